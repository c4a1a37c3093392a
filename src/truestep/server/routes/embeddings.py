"""`/v1/embeddings`."""

from fastapi import APIRouter

from truestep.server.bodies import JsonRoute

router = APIRouter(route_class=JsonRoute)
