"""Models on Azure, Bedrock and Vertex. Each cloud picks a protocol and an address for a model."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, Unpack
from urllib.parse import quote

import httpx

from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.model import Delta, Reply, Request, ToolSpec
from rho_fsm.providers._adapter import Adapter, Options, check_client, checked_extra_body
from rho_fsm.providers._credentials import (
    AwsSignature,
    AzureToken,
    Credentials,
    GoogleToken,
    Key,
    KeyFunction,
    header_value,
    key_header,
)
from rho_fsm.providers._endpoint import (
    Endpoint,
    checked_headers,
    from_environment,
    has_key_header,
    parse_url,
)
from rho_fsm.providers._event_stream import EventStream
from rho_fsm.providers._http import Client
from rho_fsm.providers._json import Object
from rho_fsm.providers._protocols import ADAPTERS
from rho_fsm.providers._vendors import CLOUDS, Api, dialect_of


class CloudOptions(Options, total=False):
    credentials: Any
    api: Api | None


class Cloud(ABC):
    """Keeps an adapter for each model that it has been asked for."""

    name: str
    _apis: tuple[Api, ...] = ("chat", "responses", "anthropic")
    _library: str  # The package that `credentials` come from,
    _method: str  # and a method by which they are known.

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        credentials: Any = None,
        api: Api | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        client: Client = None,
    ) -> None:
        if api is not None and api not in self._apis:
            raise ConfigError(f"api must be one of {', '.join(self._apis)}, not {api!r}")
        if api_key is not None and credentials is not None:
            raise ConfigError(f"give {type(self).__name__} an api_key or credentials, not both")
        if not (api_key is None or callable(api_key) or header_value(api_key, "api_key")):
            raise ConfigError("api_key is empty")
        if credentials is not None and not hasattr(credentials, self._method):
            raise ConfigError(
                f"credentials takes an object of {self._library} with a {self._method} method, not "
                f"{type(credentials).__name__}. A key, or a function that returns one, is api_key."
            )
        check_client(client)
        self._base = None if base_url is None else parse_url(base_url)
        self._credentials = credentials
        self._api, self._api_key, self._client = api, api_key, client
        self._headers = checked_headers(headers or {})
        self._extra_body = checked_extra_body(extra_body, "messages")
        self._adapters: dict[str, Adapter] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def api_for(self, model: str) -> str:
        """The protocol used for `model`. Raises `ConfigError` if a setting is missing."""
        return self._adapter(model).api

    def url_for(self, model: str) -> str:
        """The scheme, host and port that requests for `model` go to."""
        return self._adapter(model).url_for(model)

    def why_not_hosted(self, model: str, tools: Sequence[ToolSpec]) -> str | None:
        """Why `model` cannot be given the hosted ones among these tools, or None if it can."""
        return self._adapter(model).why_not_hosted(model, tools)

    def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Yield deltas, then one `Reply`; or raise `ProviderError`."""
        return self._adapter(request.model).stream(request)

    async def aclose(self) -> None:
        """Close this provider's idle connections on the running loop. It stays usable."""
        for adapter in list(self._adapters.values()):
            await adapter.aclose()

    @abstractmethod
    def _endpoint(self, model: str, api: Api) -> Endpoint: ...

    def _adapter(self, model: str) -> Adapter:
        if model not in self._adapters:
            api = self._api or dialect_of(self.name, model).api
            endpoint = self._endpoint(model, api)
            self._adapters[model] = ADAPTERS[api]._at(endpoint, self._extra_body, self._client)
        return self._adapters[model]

    def _authorization(
        self, key: Key | None, header: str, fallback: Credentials, library: str | None
    ) -> tuple[dict[str, str], Credentials | None]:
        """Return the fixed headers and any per-request credentials, which may need `library`."""
        if has_key_header(self._headers):
            return self._headers, None
        if callable(key):
            return self._headers, KeyFunction(key, "authorization")
        if key:
            return self._headers | key_header(header, key.strip()), None
        if library:
            self._require(library)
        return self._headers, fallback

    def _require(self, library: str) -> None:
        try:
            if find_spec(library):
                return
        except ModuleNotFoundError:  # Its parent package is missing too.
            pass
        raise MissingExtraError(self.name)

    def _envelope(self, model: str) -> Object:
        """The body fields to override when a Messages endpoint has the model's name in its URL."""
        return {"model": None, "anthropic_version": dialect_of(self.name, model).body_version}


class Azure(Cloud):
    """Models on Azure, where a model's name is the name of its deployment.

    Pass `api` if that name does not show the model's family. `credentials` is a credential from
    azure-identity, either sync or async.
    """

    name = "azure"
    _library, _method = "azure-identity", "get_token"

    def __init__(self, **options: Unpack[CloudOptions]) -> None:
        super().__init__(**options)
        self._token = AzureToken(self._credentials)

    def _endpoint(self, model: str, api: Api) -> Endpoint:
        foundry = _foundry_address() if api == "anthropic" else None
        base = self._base or foundry or _url_from("AZURE_OPENAI_ENDPOINT")
        if base is None:
            raise ConfigError(
                "no address for azure: set AZURE_OPENAI_ENDPOINT (or, in Python, base_url=) to "
                "one such as https://RESOURCE.openai.azure.com"
            )
        key, header = self._api_key, "api-key"
        if key is None and self._credentials is None:
            key, header = self._key_from_environment(api, own_resource=base is foundry)
        library = "azure.identity" if self._credentials is None else None
        headers, credentials = self._authorization(key, header, self._token, library)
        # The portal shows a resource's address with any of these paths.
        root = re.sub(r"/(openai|anthropic|models|api/projects)(/.*)?$|/$", "", base.path)
        base = base.copy_remove_param("api-version").copy_with(path=root or "/")
        if api == "anthropic":
            host = re.sub(
                r"\.(openai|cognitiveservices)\.azure\.", ".services.ai.azure.", base.host
            )
            base, path = base.copy_with(host=host), "/anthropic"
            if "api-key" in headers:
                headers = {"x-api-key": headers["api-key"]} | headers
        else:
            path = "/openai/v1"
        adapter = ADAPTERS[api]
        headers = {**adapter._headers, **headers}
        return Endpoint(base, path + adapter._path, CLOUDS[self.name], headers, credentials)

    @staticmethod
    def _key_from_environment(api: Api, own_resource: bool) -> tuple[str, str]:
        key = from_environment("ANTHROPIC_FOUNDRY_API_KEY") if api == "anthropic" else ""
        if key or own_resource:  # The other variables may be for another resource.
            return key, "api-key"
        if token := from_environment("AZURE_OPENAI_AD_TOKEN"):
            return token, "authorization"
        return from_environment("AZURE_OPENAI_API_KEY"), "api-key"


def _foundry_address() -> httpx.URL | None:
    if resource := from_environment("ANTHROPIC_FOUNDRY_RESOURCE"):
        resource = _host_label(resource, "ANTHROPIC_FOUNDRY_RESOURCE", "my-resource")
        return parse_url(f"https://{resource}.services.ai.azure.com")
    return _url_from("ANTHROPIC_FOUNDRY_BASE_URL")


class Bedrock(Cloud):
    """Models on Amazon Bedrock.

    Unless `endpoint` is given, an inference profile, an ARN or a versioned id is sent to the
    runtime endpoint, and any other id to the Mantle endpoint. `credentials` is a credentials object
    from botocore.
    """

    name = "bedrock"
    _library, _method = "botocore", "get_frozen_credentials"

    def __init__(
        self,
        *,
        region: str | None = None,
        endpoint: Literal["mantle", "runtime"] | None = None,
        **options: Unpack[CloudOptions],
    ) -> None:
        super().__init__(**options)
        if endpoint not in (None, "mantle", "runtime"):
            raise ConfigError(f"endpoint must be 'mantle' or 'runtime', not {endpoint!r}")
        region = region or from_environment("AWS_REGION", "AWS_DEFAULT_REGION")
        self._region = _host_label(region or self._profile_region(), "the region", "us-east-1")
        self._kind = endpoint
        if self._api_key is None and self._credentials is None:
            self._api_key = from_environment("AWS_BEARER_TOKEN_BEDROCK")

    def _profile_region(self) -> str:
        self._require("botocore")
        try:  # This reads the configuration file, and looks for no credentials.
            region: str = import_module("botocore.session").Session().get_config_variable("region")
        except import_module("botocore.exceptions").BotoCoreError as error:
            raise ConfigError(f"cannot read the AWS profile: {error}") from None
        if not region:
            raise ConfigError("no region for bedrock: set AWS_REGION (or, in Python, region=)")
        return region

    def _endpoint(self, model: str, api: Api) -> Endpoint:
        runtime_id = re.search(r"^(us|us-gov|eu|apac|au|ca|in|jp|global)\.|:|-v\d+$", model)
        runtime = self._kind == "runtime" if self._kind else bool(runtime_id)
        signature = AwsSignature(
            self._credentials, "bedrock" if runtime else "bedrock-mantle", self._region
        )
        headers, credentials = self._authorization(
            self._api_key, "authorization", signature, "botocore"
        )
        base, vendor = self._base_for(model, api, runtime), CLOUDS[self.name]
        if not (runtime and api == "anthropic"):
            adapter = ADAPTERS[api]
            return Endpoint(
                base, adapter._path, vendor, {**adapter._headers, **headers}, credentials
            )
        self._require("botocore")
        path = f"/model/{quote(model, safe=':')}/invoke-with-response-stream"
        headers = {"accept": "application/json"} | headers
        envelope = self._envelope(model) | {"stream": None}
        if betas := headers.pop("anthropic-beta", None):  # This endpoint takes them in the body.
            envelope["anthropic_beta"] = [beta.strip() for beta in betas.split(",")]
        return Endpoint(base, path, vendor, headers, credentials, envelope, EventStream)

    def _base_for(self, model: str, api: Api, runtime: bool) -> httpx.URL:
        """The base URL, in the form that the model maker's own SDK expects."""
        if runtime:
            root = f"https://bedrock-runtime.{self._region}.amazonaws.com"
            variable, path = "ANTHROPIC_BEDROCK_BASE_URL", ""
        else:
            root = f"https://bedrock-mantle.{self._region}.api.aws"
            variable, path = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "/anthropic"
        if api != "anthropic":
            variable = "AWS_BEDROCK_BASE_URL"
            path = "/openai/v1" if runtime else dialect_of(self.name, model).mantle_path
        return self._base or _url_from(variable) or parse_url(root + path)


class Vertex(Cloud):
    """Models on Vertex AI. `credentials` comes from google-auth; `api_key` is an access token."""

    name = "vertex"
    _apis = (*ADAPTERS,)
    _library, _method = "google-auth", "refresh"

    def __init__(
        self,
        *,
        project: str | None = None,
        location: str | None = None,
        **options: Unpack[CloudOptions],
    ) -> None:
        super().__init__(**options)
        self._project, self._location = project, location
        self._own_project: str | None = getattr(self._credentials, "project_id", None)
        self._token = GoogleToken(self._credentials)

    def _endpoint(self, model: str, api: Api) -> Endpoint:
        project, location = self._project_and_location(api)
        if location == "global":
            host = "aiplatform.googleapis.com"
        elif location in ("us", "eu"):
            host = f"aiplatform.{location}.rep.googleapis.com"
        else:
            host = f"{location}-aiplatform.googleapis.com"
        gateway = _url_from("ANTHROPIC_VERTEX_BASE_URL") if api == "anthropic" else None
        version = "v1beta1" if api == "gemini" else "v1"
        base = self._base or gateway or parse_url(f"https://{host}/{version}")
        path = f"/projects/{quote(project, safe=':')}/locations/{location}"
        envelope: Object = {}
        if api == "anthropic":
            path += f"/publishers/anthropic/models/{quote(model, safe='@')}:streamRawPredict"
            envelope = self._envelope(model)
        elif api == "gemini":
            path += "/publishers/google"
        elif api == "responses":
            path += "/publishers/openai/v1/responses"
        else:
            path += "/endpoints/openapi/chat/completions"
            envelope = {"model": model if "/" in model else f"google/{model}"}
        headers, credentials = self._authorization(
            self._api_key, "authorization", self._token, "google.auth"
        )
        return Endpoint(base, path, CLOUDS[self.name], headers, credentials, envelope)

    def _project_and_location(self, api: Api) -> tuple[str, str]:
        # Google's and Anthropic's SDKs read different variables. Prefer those of the model's maker.
        order = -1 if api == "anthropic" else 1
        projects = ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")[::order]
        locations = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")[::order]
        if not (project := self._project or from_environment(*projects) or self._own_project):
            raise ConfigError(
                "no project for vertex: set GOOGLE_CLOUD_PROJECT (or, in Python, project=)"
            )
        if not (location := self._location or from_environment(*locations)):
            raise ConfigError(
                "no location for vertex: set GOOGLE_CLOUD_LOCATION (or, in Python, location=) to "
                "a region or to global"
            )
        return project, _host_label(location, "the location", "europe-west1")


PROVIDERS: dict[str, Callable[[], Cloud]] = {"azure": Azure, "bedrock": Bedrock, "vertex": Vertex}


def _url_from(variable: str) -> httpx.URL | None:
    address = from_environment(variable)
    return parse_url(address, variable) if address else None


def _host_label(value: str, source: str, example: str) -> str:
    """`value` becomes part of a host's name, so it must not be able to name another host."""
    if not isinstance(value, str) or not re.fullmatch(r"[a-zA-Z0-9-]+", value):
        raise ConfigError(f"{source} must be a name such as {example}, not {value!r}")
    return value
