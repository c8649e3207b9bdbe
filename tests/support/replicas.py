"""Stand-in engines that report on themselves, and a router in front of them. Time stands still."""

from tests.support.engines import make_request
from tests.support.stand_in import stand_in_engine
from warmkv.deployments.routing.report import Reporter
from warmkv.deployments.routing.routing import Router
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Rates, Work
from warmkv.engine.scheduler.request import reusable_blocks

BLOCK = 16
CPU_RATES = Rates(0.025, 0.004, 4e-7, 0.004, 3e-6)


class ReportingReplica:
    def __init__(self, blocks=256, rates=CPU_RATES, **options):
        self.engine = stand_in_engine(blocks, BLOCK, **{"max_step_tokens": 256} | options)
        self.kv = self.engine.kv
        self.reporter = Reporter(self.engine.scheduler, now=0)
        self.rates = rates

    def add(self, request):
        self.engine.scheduler.add(request)
        self.reporter.acknowledge(request.id)

    def step(self):
        step = self.engine.step()
        self.reporter.observe(step.plan, self.rates.seconds(Work.of(step.plan)))
        return step.updates

    def drain(self):
        updates = []
        while self.engine.has_work:
            updates += self.step()
        return updates

    def serve(self, prompt, max_tokens=1, **fields):
        self.add(make_request(prompt, max_tokens=max_tokens, **fields))
        return self.drain()


class RoutedReplicas:
    def __init__(self, names="abcd", **options):
        self.replicas = {name: ReportingReplica(**options) for name in names}
        self.router = Router(seed=0)
        self.publish_reports()

    def publish_reports(self):
        self.reports = {name: it.reporter.report() for name, it in self.replicas.items()}

    def route(self, prompt, namespace="", now=0, router=None):
        chain, reusable = (
            TokenChain(prompt, BLOCK, namespace),
            reusable_blocks(len(prompt), None, BLOCK),
        )
        return (router or self.router).route(chain, reusable, self.reports, now)

    def send(self, prompt, *, namespace="", max_tokens=1):
        """Route and queue a request. Returns the replica's name and the request."""
        request = make_request(prompt, namespace=namespace, max_tokens=max_tokens)
        route = self.route(prompt, namespace)
        self.router.place(request.id, route, route.ranked[0], now=0)
        self.replicas[route.ranked[0]].add(request)
        return route.ranked[0], request

    def serve(self, prompt, *, report=True, **fields):
        """Send a request and see it to its end. Returns the replica's name and the updates."""
        name, request = self.send(prompt, **fields)
        updates = self.replicas[name].drain()
        self.router.finish(request.id)
        if report:
            self.publish_reports()
        return name, updates
