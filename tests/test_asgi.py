"""CancelOnDisconnect: on real uvicorn with a real socket, then on plain ASGI calls for what a socket cannot force."""

import asyncio
import contextlib
import contextvars

import anyio
import pytest

from aiograd.asgi import CancelOnDisconnect
from tests.helpers import PATIENCE, Gate, awaiting, leaf, until

fastapi = pytest.importorskip("fastapi")
httpx = pytest.importorskip("httpx")
pytest.importorskip("uvicorn")
serving = pytest.importorskip("examples.loopback").serving

LAYOUTS = ["alone", "behind other middleware", "in front of other middleware"]
on_every_layout = pytest.mark.parametrize("layout", LAYOUTS)
DISCONNECT = {"type": "http.disconnect"}


@pytest.fixture(autouse=True)
def server_logs_no_error(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]


def new_app(layout="alone", **options):
    app = fastapi.FastAPI()
    app.state.statuses = []

    async def note_status(request, call_next):
        response = await call_next(request)
        app.state.statuses.append(response.status_code)
        return response

    if layout == "in front of other middleware":
        app.middleware("http")(note_status)
    app.add_middleware(CancelOnDisconnect, **options)
    if layout == "behind other middleware":
        app.middleware("http")(note_status)
    return app


@contextlib.asynccontextmanager
async def posting(url, body=b"", headers=None):
    """A client that sends one request and hangs up at the end of the block."""
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
    headers = headers or f"Content-Length: {len(body)}"
    writer.write(f"POST / HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n".encode() + body)
    try:
        async with asyncio.timeout(PATIENCE):
            yield reader
    finally:
        writer.close()
        await writer.wait_closed()


@on_every_layout
async def test_leaving_cancels_the_pass_and_changes_no_gradient(layout):
    app, gate, x, cleaned_up = new_app(layout), Gate(), leaf(1.0), asyncio.Event()

    @app.post("/")
    async def learn(request: fastapi.Request):
        await request.body()
        try:
            await (awaiting(gate, x) + x).sum().backward_async()
        finally:
            with anyio.CancelScope(shield=layout == "in front of other middleware"):  # whose own scope cancels again
                await asyncio.sleep(0)
            cleaned_up.set()

    async with serving(app) as url:
        async with posting(url, b"data"):
            await gate.wait_reached()
        await until(cleaned_up.is_set)
    assert gate.left and x.grad is None
    assert app.state.statuses == ([499] if layout == "behind other middleware" else [])


@pytest.mark.one_loop
@on_every_layout
@pytest.mark.parametrize(
    ("body", "headers"),
    [(b"", None), (b"x" * 500_000, None), (b"4\r\nhalf\r\n", "Transfer-Encoding: chunked")],
    ids=["no body", "large body", "unfinished body"],
)
async def test_a_handler_that_never_reads_the_body_is_cancelled(layout, body, headers):
    app, gate = new_app(layout), Gate()
    app.post("/")(gate.__call__)
    async with serving(app) as url:
        async with posting(url, body, headers):
            await gate.wait_reached()
        await until(lambda: gate.left)


@pytest.mark.one_loop
@on_every_layout
async def test_leaving_stops_a_streamed_response(layout):
    app, gate = new_app(layout), Gate()

    async def chunks():
        yield b"first"
        await gate()

    app.post("/")(lambda: fastapi.responses.StreamingResponse(chunks()))
    async with serving(app) as url:
        async with posting(url) as reader:
            await reader.readuntil(b"first")
            await gate.wait_reached()
        await until(lambda: gate.left)


@pytest.mark.one_loop
@on_every_layout
async def test_streamed_bodies_larger_than_the_buffer_arrive_whole(layout):
    app, pieces = new_app(layout, max_buffer=1_000), [bytes([number]) * 20_000 for number in range(50)]

    async def stream(chunks):
        for chunk in chunks:
            yield chunk

    @app.post("/")
    async def echo(request: fastapi.Request):
        return fastapi.responses.StreamingResponse(stream([chunk async for chunk in request.stream()]))

    async with serving(app) as url, httpx.AsyncClient(trust_env=False, verify=False) as client:
        for _ in range(2):  # the second on the same connection
            assert (await client.post(url, content=stream(pieces))).content == b"".join(pieces)


@on_every_layout
async def test_background_tasks_survive_the_client(layout):
    app, gate, x = new_app(layout), Gate(), leaf(1.0)

    @app.post("/")
    async def accept(background: fastapi.BackgroundTasks):
        background.add_task(awaiting(gate, x).sum().backward_async)
        return "accepted"

    async with serving(app) as url:
        async with posting(url, headers="Connection: close") as reader:
            assert (await reader.read()).endswith(b'"accepted"')
        await gate.wait_reached()
        gate.release.set()
    assert x.grad.item() == 1.0


@pytest.mark.one_loop
@pytest.mark.parametrize(("reads", "first_status"), [(False, b"200"), (True, b"100")])
async def test_only_the_handler_asks_a_waiting_client_for_its_body(reads, first_status):
    app, gate = new_app(), Gate()

    @app.post("/")
    async def decide(request: fastapi.Request):
        await gate()
        if reads:
            await request.body()

    async with serving(app) as url, posting(url, headers="Expect: 100-continue\r\nContent-Length: 9") as reader:
        await gate.wait_reached()
        gate.release.set()
        assert (await reader.readline()).split()[1] == first_status


class Peer:
    """The server's side of one ASGI call."""

    def __init__(self, *messages):
        self.incoming, self.sent = asyncio.Queue(), []
        for message in messages:
            self.incoming.put_nowait(message)

    async def receive(self):
        message = await self.incoming.get()
        if isinstance(message, Exception):
            raise message
        return message

    async def send(self, message):
        self.sent.append(message)

    async def call(self, app, method="POST", **options):
        await CancelOnDisconnect(app, **options)({"type": "http", "method": method}, self.receive, self.send)


def chunk(body, more=True):
    return {"type": "http.request", "body": body, "more_body": more}


def start(status=200, **fields):
    return {"type": "http.response.start", "status": status, **fields}


def body(content, more):
    return {"type": "http.response.body", "body": content, "more_body": more}


async def let_ready_tasks_run():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("size", [0, 1_000])
async def test_reading_ahead_is_bounded_and_resumes(size):
    messages = [*[chunk(b"x" * size)] * 999, chunk(b"end", more=False)]
    peer = Peer(*messages)

    async def app(scope, receive, send):
        await let_ready_tasks_run()
        assert 0 < len(messages) - peer.incoming.qsize() <= (20 if size == 0 else 5)
        assert [await receive() for _ in messages] == messages

    await peer.call(app, max_buffer=5_000)


@pytest.mark.parametrize(
    ("method", "messages", "survives"),
    [
        ("POST", [start(), body(b"all", False)], True),
        ("POST", [start(), body(b"some", True)], False),
        ("POST", [start(headers=[(b"content-length", b"3")]), body(b"all", True)], True),
        ("POST", [start(headers=[(b"content-length", b"9")]), body(b"some", True)], False),
        ("POST", [start(204)], True),
        ("HEAD", [start()], True),
        ("POST", [start(), {"type": "http.response.pathsend", "path": "file"}], True),
        ("POST", [start(trailers=True), body(b"all", False)], False),
        ("POST", [start(trailers=True), body(b"all", False), {"type": "http.response.trailers"}], True),
    ],
)
async def test_watching_stops_once_the_client_has_the_whole_response(method, messages, survives):
    peer, ended = Peer(chunk(b"", more=False)), []

    async def app(scope, receive, send):
        await receive()
        for message in messages:
            await send(message)
        peer.incoming.put_nowait(DISCONNECT)
        ended.append(await receive())

    await peer.call(app, method)
    assert ended == [DISCONNECT] * survives
    assert len(peer.sent) == len(messages)  # a cut-off response is never made to look whole


async def test_a_disconnect_leaves_no_trace_on_the_callers_task():
    peer, gate, tasks = Peer(DISCONNECT), Gate(), asyncio.all_tasks()
    await peer.call(lambda *_: gate())
    assert gate.left and peer.sent[0]["status"] == 499
    assert asyncio.current_task().cancelling() == 0 and asyncio.all_tasks() == tasks


async def test_a_server_that_refuses_to_send_after_the_disconnect():
    async def send(message):
        raise ConnectionResetError

    gate = Gate()
    await CancelOnDisconnect(lambda *_: gate())({"type": "http"}, Peer(DISCONNECT).receive, send)
    assert gate.left


@pytest.mark.parametrize("client_leaves_too", [False, True])
async def test_outside_cancellation_passes_through(client_leaves_too):
    peer, gate, tasks = Peer(), Gate(), asyncio.all_tasks()
    task = asyncio.create_task(peer.call(lambda *_: gate()))
    await gate.wait_reached()
    if client_leaves_too:
        peer.incoming.put_nowait(DISCONNECT)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and not peer.sent and asyncio.all_tasks() == tasks


@pytest.mark.parametrize("while_unwinding", [False, True])
async def test_a_handlers_error_passes_through(while_unwinding):
    error = TimeoutError("the handler's own")

    async def app(scope, receive, send):
        try:
            if while_unwinding:
                await Gate()()
        finally:
            raise error

    with pytest.raises(TimeoutError) as raised:
        await Peer(DISCONNECT).call(app)
    assert raised.value is error and asyncio.current_task().cancelling() == 0


async def test_an_error_from_receive_reaches_the_handler_in_order():
    received = []

    async def app(scope, receive, send):
        while True:
            received.append(await receive())

    with pytest.raises(OverflowError, match="too large"):
        await Peer(chunk(b"fits"), OverflowError("too large")).call(app)
    assert received == [chunk(b"fits")]


async def test_middleware_that_replays_the_body_for_ever():
    reads = []

    async def replay():
        reads.append(chunk(b"again", more=False))
        return reads[-1]

    async def app(scope, receive, send):
        await let_ready_tasks_run()
        assert len(reads) == 2
        assert [await receive() for _ in range(3)] == reads

    await CancelOnDisconnect(app)({"type": "http"}, replay, Peer().send)


async def test_context_variables_go_in_and_come_out():
    variable = contextvars.ContextVar("request")

    async def app(scope, receive, send):
        variable.set(variable.get() + " and inner")

    variable.set("outer")
    await Peer().call(app)
    assert variable.get() == "outer and inner"


@pytest.mark.parametrize("kind", ["lifespan", "websocket"])
async def test_other_scopes_are_left_alone(kind):
    peer, calls = Peer(), []

    async def app(*arguments):
        calls.append(arguments)

    await CancelOnDisconnect(app)({"type": kind}, peer.receive, peer.send)
    assert calls == [({"type": kind}, peer.receive, peer.send)]


def test_bad_arguments():
    with pytest.raises(TypeError, match="ASGI application, got 'main:app'"):
        CancelOnDisconnect("main:app")
    with pytest.raises(ValueError, match=r"max_buffer .* got 0"):
        CancelOnDisconnect(new_app(), max_buffer=0)


async def test_a_handler_is_cancelled_under_a_server_whose_tasks_ignore_cancels(monkeypatch):
    class Imitation:  # as Granian's with `--task-impl rust`
        def cancel(self, message=None):
            return False

        def cancelling(self):
            return 0

    own, current_task, started, sent = asyncio.current_task(), asyncio.current_task, asyncio.Event(), []

    async def app(scope, receive, send):
        started.set()
        await asyncio.Event().wait()

    async def receive():
        await started.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "current_task", lambda: Imitation() if current_task() is own else current_task())
        await CancelOnDisconnect(app)({"type": "http"}, receive, send)
    assert sent[0]["status"] == 499
