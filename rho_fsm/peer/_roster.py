"""Creates the root session and its workers, and restores them after a restart."""

import itertools
import logging
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any, TypeAlias, cast

from attrs import define, evolve, field
from msgspec.structs import replace

from rho_fsm.errors import ConfigError, MissingExtraError, RefusedError
from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request
from rho_fsm.peer import _limits, _message_tool
from rho_fsm.peer._folder import Profile, address_of
from rho_fsm.peer._frames import ROOT
from rho_fsm.peer._requests import Define
from rho_fsm.peer._session import HubContext, Session
from rho_fsm.runtime import Agent

# Makes a worker's provider from its `base_url` (or None) and its API key (or "").
WorkerProvider: TypeAlias = Callable[[str | None, str], Provider]

_log = logging.getLogger("rho_fsm")
_MAY_HOLD_SECRET = re.compile("[@?#]")


@define(kw_only=True, repr=False)
class Roster:
    """A hub's sessions, by address.

    A restored worker is unusable if its provider cannot be rebuilt, for example because its key was
    not stored. It stays so until `define` replaces it.
    """

    hub: HubContext
    settings: Mapping[str, Any]  # The root's arguments to `Agent`. A worker overrides some.
    worker_provider: WorkerProvider
    read_only_tools: Collection[str]
    max_workers: int | None  # None if the host has not chosen.
    sessions: dict[str, Session] = field(factory=dict)
    own_providers: list[Provider] = field(factory=list)

    def restore(self, own_root: Agent[Any] | None) -> None:
        profiles = self.hub.folder.profiles() if self.hub.folder else {}
        root = Profile(
            effort=self.settings["effort"], plan_mode=profiles.pop(ROOT, Profile()).plan_mode
        )
        self.sessions[ROOT] = self._session(ROOT, root, self.settings["provider"], agent=own_root)
        for address, profile in profiles.items():
            try:
                self._require_workers_allowed()
                if profile.had_secret:
                    raise ConfigError("its key, or a base_url that may hold one, was not stored")
                session = self._session(address, profile, self._provider(profile.base_url, None))
            except (ConfigError, MissingExtraError) as error:
                _log.warning("%s must be defined again: %s", address, error)
                session = self._session(address, profile, _NoProvider(), unusable=str(error))
            self.sessions[address] = session

    def define(self, worker: Define) -> str:
        self._require_workers_allowed()
        address = self._unused_address() if worker.name is None else address_of(worker.name)
        old = self._check_room_for(address)
        offered = [*(tool.name for tool in self.settings["tools"]), _message_tool.NAME]
        if unknown := set(worker.tools or ()).difference(offered):
            raise ConfigError(
                f"the server has no tool {min(unknown)[:100]!r}: it has {', '.join(offered)}"
            )
        secret_url = bool(_MAY_HOLD_SECRET.search(worker.base_url or ""))
        profile = Profile(
            order=1 + max(session.profile.order for session in self.sessions.values()),
            model=worker.model,
            effort=worker.effort or self.settings["effort"],
            role=worker.role,
            tools=worker.tools,
            read_only=bool(worker.read_only),
            base_url=None if secret_url else worker.base_url,
            had_secret=secret_url or bool(worker.api_key),
        )
        if old:
            profile = replace(profile, order=old.profile.order, plan_mode=old.profile.plan_mode)
        session = self._session(address, profile, self._provider(worker.base_url, worker.api_key))
        if self.hub.folder:
            self.hub.folder.save(address, profile)
        self.sessions[address] = session
        return address

    def _require_workers_allowed(self) -> None:
        rules = self.settings.get("rules", ())
        if self.max_workers is None and any(rule.scope != "shared" for rule in rules):
            raise ConfigError(
                'rules count within one session unless they have scope="shared", so each worker '
                "would get their allowance anew. To allow that, pass max_workers=N to the Hub "
                "(to the command, --max-workers N)"
            )

    def _unused_address(self) -> str:
        taken = {address.lower() for address in self.sessions}
        addresses = (address_of(f"w{number}") for number in itertools.count(1))
        return next(address for address in addresses if address not in taken)

    def _check_room_for(self, address: str) -> Session | None:
        """Raise if a worker cannot be added. Return any unusable worker that it replaces."""
        if (old := self.sessions.get(address)) and old.unusable:
            return old
        for taken in self.sessions:
            if taken.lower() == address.lower():  # Some file systems ignore case.
                raise RefusedError(f"{taken} exists already")
        most = _limits.MAX_WORKERS if self.max_workers is None else self.max_workers
        if len(self.sessions) > most:
            raise RefusedError(f"this server takes {most:,} workers at most")
        return None

    def _provider(self, base_url: str | None, api_key: str | None) -> Provider | None:
        if base_url is None and not api_key:
            return cast(Provider | None, self.settings["provider"])
        # Pass "" and not None, or the adapter would take a key from the environment.
        return self.worker_provider(base_url, api_key or "")

    def _session(
        self,
        address: str,
        profile: Profile,
        provider: Provider | None,
        unusable: str | None = None,
        agent: Agent[Any] | None = None,
    ) -> Session:
        tools = [
            tool
            for tool in self.settings["tools"]
            if (profile.tools is None or tool.name in profile.tools)
            and (tool.name in self.read_only_tools or not profile.read_only)
        ]
        policy = self.settings["policy"]
        settings = {
            **self.settings,
            "provider": provider,
            "system": "\n\n".join(filter(None, [self.settings["system"], profile.role])) or None,
            "policy": evolve(policy, max_cost=None) if unusable else policy,
        }
        if agent is None:
            settings |= {"session": None, "journal": None}
        session = Session(
            self.hub,
            address,
            profile,
            [*tools, _message_tool.message_tool(address, self.sessions)],
            {*self.read_only_tools, _message_tool.NAME},
            settings,
            unusable=unusable,
            agent=agent,
        )
        if provider and provider is not self.settings["provider"]:
            self.own_providers.append(provider)
        return session


class _NoProvider:
    def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        raise ProviderError("this worker must be defined again")


def provider_at(base_url: str | None, api_key: str, adapter: str = "OpenAIChat") -> Provider:
    from rho_fsm import providers

    if base_url is None:
        raise ConfigError("api_key needs a base_url, to say where the key may go")
    provider: Provider = getattr(providers, adapter)(base_url=base_url, api_key=api_key)
    return provider
