"""Only requests with equal namespaces share blocks."""

import json


def cache_namespace(tenant: str, extra: str | None, adapter_digest: str | None = None) -> str:
    """Whatever `extra` is, two tenants never share a namespace, and neither do two adapters."""
    if adapter_digest:
        return json.dumps([tenant, extra or None, adapter_digest])
    return json.dumps([tenant, extra]) if tenant or extra else ""


def under_weights(namespace: str, version: str) -> str:
    """The same namespace for weights that were swapped in. Other weights never meet its KV."""
    return json.dumps([tenant_of(namespace), {"weights": version, "within": namespace}])


def weights_of(namespace: str) -> str:
    """The version that `under_weights` was given, if any."""
    extra = json.loads(namespace)[1] if namespace[:1] == "[" else None
    return str(extra["weights"]) if isinstance(extra, dict) else ""


def tenant_of(namespace: str) -> str:
    return str(json.loads(namespace)[0]) if namespace else ""


def is_anonymous(namespace: str) -> bool:
    """Whether it is shared by all clients without a key or a salt, who may be strangers."""
    tenant, extra, *_ = json.loads(namespace) if namespace[:1] == "[" else (namespace, None)
    return is_anonymous(extra["within"]) if isinstance(extra, dict) else not (tenant or extra)
