"""Agents of the size and the kinds of rule that the pictures must cope with."""

from datetime import timedelta

from statemachine import State, StateChart

from rho_fsm import Agent, Policy, rules, tool
from rho_fsm.testing import ScriptedProvider
from rho_fsm.tools import workspace_tools

MOST_REPLICAS = 20


def named(name, **options):
    def run(order_id: str) -> str:
        return "ok"

    return tool(run, name=name, description="A tool.", **options)


def agent_with(*rules, tools=("pay", "ship"), model="m", **settings):
    tools = [named(each) if isinstance(each, str) else each for each in tools]
    return Agent(model, provider=ScriptedProvider(), tools=tools, rules=rules, **settings)


class Release(StateChart):
    working = State(initial=True)
    proposed, reviewed = State(), State()
    github_create_pull_request = working.to(proposed)
    github_request_review = proposed.to(reviewed)
    github_merge_pull_request = reviewed.to(working)


def deploy(service: str, replicas: int) -> str:
    """Deploy a service."""
    return "ok"


def coding_agent(root="."):
    reading = ["get_issue", "list_issues", "search_code", "get_file_contents", "list_commits"]
    writing = ["add_issue_comment", "create_pull_request", "request_review", "merge_pull_request"]
    github = [named(f"github_{name}", read_only=True) for name in reading]
    github += [named(f"github_{name}") for name in (*writing, "create_branch", "push_files")]
    github.append(named("github_delete_branch", needs_approval=True))
    fetch = named("fetch_page", read_only=True, timeout=30)
    reader = agent_with(tools=[fetch], model="tiny").as_tool("reader", "Read a page.")
    helper = agent_with(
        rules.at_most(20, "fetch_page", scope="prompt"),
        tools=[*workspace_tools(root, ["read"]), named("web_search", read_only=True), reader],
        model="small",
    )
    tests = rules.latest("run_tests", since=["edit", "write"], within=timedelta(minutes=30))

    @rules.only_if(deploy, otherwise=rules.ask("lead", expires=timedelta(hours=2)))
    def safe(replicas, result=tests, now=rules.NOW):
        """Deploy only what passed its tests, and not at the weekend."""
        if now.weekday() >= 5:
            return "Wait until Monday."
        return "failed" not in result and replicas <= MOST_REPLICAS

    outward = ["github_add_issue_comment", "github_create_pull_request", "github_push_files"]
    return agent_with(
        rules.requires("edit", after="read", same="path"),
        rules.only_if(["edit", "write"], lambda path: path.startswith("src/")),
        rules.requires("github_push_files", after="run_tests", since=["edit", "write", "bash"]),
        rules.never(
            outward,
            after_reading=["github_get_issue", "fetch_page"],
            otherwise=rules.ask("user"),
            name="Nothing goes out unapproved after reading an issue or a page",
        ),
        rules.at_most(3, deploy, within=timedelta(hours=1), same="service"),
        rules.at_most(lambda team=rules.label("quota"): team * 2, deploy, of="replicas"),
        safe,
        rules.machine(Release, may_end_in=["working", "reviewed"]),
        tools=[
            *workspace_tools(root),
            "run_tests",
            deploy,
            *github,
            helper.as_tool("helper", "Look something up.", nested=True),
        ],
        model="large",
        labels={"quota": 50},
        policy=Policy(max_tokens=2_000_000, context_window=200_000),
    )
