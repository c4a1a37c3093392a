"""The OpenAPI document behind `/docs`."""
