"""The HTTP routes for probes, scrapers and people."""

from functools import partial
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api.http import json_response
from baton.api.status._page import page, snapshot
from baton.api.status._prometheus import Exporter
from baton.core import RequestError
from controller.server import Controller


def operator_routes(controller: Controller) -> list[Route]:
    return [
        Route("/", _page),
        Route("/_status", partial(_status, controller)),
        Route("/health", partial(_health, controller)),
        Route("/live", _live),
        Route("/version", partial(_version, version("baton-serve"))),
        Route("/ready", partial(_ready, controller)),
        Route("/metrics", partial(_metrics, controller)),
    ]


async def _page(request: Request) -> Response:
    return page()


async def _status(controller: Controller, request: Request) -> Response:
    return json_response(snapshot(controller))


async def _health(controller: Controller, request: Request) -> Response:
    if not controller.healthy:
        raise RequestError("The cluster is not ready. `baton admin status` shows its nodes.", status=503)
    return json_response({"status": "ok"})


async def _live(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _version(number: str, request: Request) -> Response:
    return json_response({"version": number})


async def _ready(controller: Controller, request: Request) -> Response:
    if not controller.knows_members:
        raise RequestError("This controller has not yet read the cluster's members from etcd.", status=503)
    if not controller.is_open:
        raise RequestError("A change is being rolled, and other controllers serve meanwhile.", status=503)
    return json_response({"status": "ok"})


async def _metrics(controller: Controller, request: Request) -> Response:
    if (metrics := controller.observer.metrics) is None:
        raise RequestError("Metrics are switched off (--no-enable-metrics).", status=404)
    return Response(generate_latest(Exporter(controller, metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
