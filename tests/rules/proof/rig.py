"""Proofs without the exploration of the core that `verify` adds."""

from rho_fsm import Agent
from rho_fsm.rules.proof.prove import prove
from rho_fsm.testing import ScriptedProvider
from rho_fsm.verify import Report
from rho_fsm.verify._verify import add_findings, subject_of


def agent_with(tools, stated=(), script=(), **options):
    provider = ScriptedProvider(script, default="Done.")
    return Agent("m", provider=provider, tools=tools, rules=stated, **options)


def proof(agent, claims=(), limit=200_000):
    report = Report(())
    add_findings(report, prove(subject_of(agent), claims, limit))
    return report


def verdict(agent, claim, limit=200_000):
    report = proof(agent, [claim], limit)
    return "proved" if report.proved else "false" if report.violations else "undecided"
