"""Only requests with equal namespaces share blocks."""

import json


def cache_namespace(tenant: str, extra: str | None) -> str:
    """Whatever `extra` is, two tenants never share a namespace."""
    return json.dumps([tenant, extra]) if tenant or extra else ""


def tenant_of(namespace: str) -> str:
    return str(json.loads(namespace)[0]) if namespace else ""
