"""The status page in a headless browser. Selenium blocks, so it runs beside the loop that the controller is on."""

import asyncio
import contextlib
import re
import shutil
import signal

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestServer
from selenium import webdriver
from selenium.webdriver.common.by import By

from baton.protocol import Claim, PlannerDecision, PlannerRecord
from tests.client import until
from tests.records import FINGERPRINT
from tests.rig import Rig, prompt
from tests.tokenizer import HERMES_TEMPLATE, ids

MARKUP = "<img src=x onerror=document.title=1><b>&amp;</b>"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    async def open(self, url):
        await asyncio.to_thread(self.driver.get, url)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.driver.execute_script, script, *arguments)

    async def text(self, selector):
        """What a person sees there, which is nothing if it is hidden."""
        script = (
            "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found.innerText"
        )
        return await self.run(script, selector) or ""

    async def sees(self, selector, pattern):
        async def look():
            await asyncio.sleep(0.1)
            return re.search(pattern, await self.text(selector))

        return await until(look, f"{pattern!r} in {selector}")

    async def type(self, selector, text):
        def enter():
            field = self.driver.find_element(By.CSS_SELECTOR, selector)
            field.clear()
            field.send_keys(text)

        await asyncio.to_thread(enter)

    async def click(self, selector):
        await asyncio.to_thread(lambda: self.driver.find_element(By.CSS_SELECTOR, selector).click())

    async def send(self, text, max_tokens):
        await self.fill(text, max_tokens)
        await self.click("#send")

    async def fill(self, text, max_tokens):
        await self.sees("#send:enabled", "Send")
        await self.type("#prompt", text)
        await self.type("#max-tokens", str(max_tokens))


@pytest.fixture
def browser(driver):
    yield Browser(driver)
    driver.get("about:blank")
    # Faults in the script and breaches of the policy land here. So do the failed requests that tests bring about.
    assert not [entry for entry in driver.get_log("browser") if entry["source"] != "network"]


@contextlib.asynccontextmanager
async def load(rig):
    async def client(name):
        while not done.is_set():
            await rig.matches_reference(prompt(40, name), 40)

    done = asyncio.Event()
    rig.dials["decode-0"].step_s.value = 0.02
    clients = asyncio.gather(*map(client, range(3)))
    try:
        yield
    finally:
        done.set()
        await clients


async def test_the_page_follows_load_and_loads_nothing_from_elsewhere(rig, browser):
    await browser.open(rig.url)
    await browser.sees("#health", "serving")
    await browser.sees("#output figcaption", "^0 /s")
    assert await browser.text("#model") == "acme/rig"
    assert re.search(r"prefill-0\s+ready\s+0 of 1,000.*decode-0\s+ready", await browser.text("#nodes"), re.S)
    async with load(rig):
        await browser.sees("#phase-decode", "[1-3]")
        await browser.sees("#nodes tr:last-child", r"[1-9]\d* of 1,000.*KiB")
        await browser.sees("#output figcaption", r"^[\d.,]*[1-9][\d.,]* /s")
        await browser.sees("#first-token figcaption", r"p50 [\d.]+ m?s\s+p99 [\d.]+ m?s")
        median, unit = (await browser.sees("#between-tokens figcaption", r"p50 ([\d.]+) (m?s)")).groups()
        assert unit == "s" or float(median) >= 15  # A step sleeps for 20 ms, and that bucket starts at 15.
        assert await browser.run("return document.querySelector('#output .line').getBBox().height") > 0
    await browser.sees("#phase-decode", "0")
    await rig.admin("Drain", id="prefill-0")
    await browser.sees("#nodes tr", "drained")
    fetched = await browser.run("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(fetched) == {f"{rig.url}/_status"}


@pytest.fixture
def template(tokenizer_folder, tmp_path):
    """The chat template's file, in a copy of the tokenizer. The rig repeats a prompt that starts with <s>."""
    return shutil.copytree(tokenizer_folder, tmp_path / "tokenizer") / "chat_template.jinja"


async def test_markup_from_the_model_its_name_and_a_refusal_stays_text(etcd, template, browser):
    template.write_text(
        "{% set text = messages[0].content %}{{ raise_exception(text) if text[0] == '!' }}<s>{{ text }}"
    )
    async with Rig(etcd, template.parent) as rig:
        rig.server.controller.model_name = MARKUP
        await browser.open(rig.url)
        await browser.send(MARKUP, len(ids(MARKUP)))
        await browser.sees("#timing", f"all {len(ids(MARKUP))} after")
        assert await browser.text("#answer") == await browser.text("#model") == MARKUP
        await browser.send(f"!{MARKUP}", 5)
        await browser.sees("#failure", re.escape(MARKUP))
        assert await browser.run("return [document.title, document.images.length]") == ["Baton", 0]


async def test_an_answer_streams_without_a_chat_template_and_stop_ends_its_request(etcd, template, browser):
    template.unlink()
    async with Rig(etcd, template.parent) as rig:
        rig.dials["decode-0"].hold_steps.value = True
        await browser.open(rig.url)
        await browser.send("<s>abc", 400)
        await browser.sees("#answer", "^a$")
        rig.dials["decode-0"].step_s.value = 0.5
        rig.dials["decode-0"].hold_steps.value = False
        await browser.sees("#answer", "^abc")
        await browser.click("#stop")
        await until(lambda: rig.server.controller.observer.metrics.outcomes["abort"])
        await browser.sees("#ending", "Stopped")
        assert not await browser.text("#failure")


async def test_a_thought_is_shown_as_one_and_only_an_answer_that_was_cut_is_marked(etcd, template, browser):
    template.write_text("{% set script = messages[0].content %}" + HERMES_TEMPLATE)
    async with Rig(etcd, template.parent) as rig:
        await browser.open(rig.url)
        await browser.send("<think>Let me see</think>Four", 10)
        await browser.sees("#ending", "Cut off by the token limit")
        assert (await browser.text("#thought"), await browser.text("#answer")) == ("Let", "")
        await browser.send("<think>Let me see</think>Four", 100)
        await browser.sees("#timing", "all 30")
        assert [await browser.text(each) for each in ("#thought", "#answer", "#ending")] == ["Let me see", "Four", ""]
        await browser.send("Five", 100)
        await browser.sees("#answer", "Five")
        assert not await browser.text("#thinking")


async def test_a_double_click_on_send_gives_one_whole_answer(rig, browser):
    def click_twice():
        button = browser.driver.find_element(By.ID, "send")
        webdriver.ActionChains(browser.driver).double_click(button).perform()

    await browser.open(rig.url)
    await browser.fill("Hello", 3)
    rig.dials["decode-0"].hold_steps.value = True
    await asyncio.to_thread(click_twice)
    rig.dials["decode-0"].hold_steps.value = False
    await browser.sees("#timing", "all 3 after")
    await until(lambda: rig.server.controller.observer.metrics.outcomes == {"length": 1})


async def abort_after_the_first_token(rig):
    timelines = rig.server.controller.observer.timelines.values()
    running = await until(lambda: next((each for each in timelines if each.output_tokens), None))
    await rig.admin("Abort", id=running.caller.request_id)


async def test_the_cause_of_an_abort_reaches_the_page_even_while_that_is_busy(rig, browser):
    rig.dials["decode-0"].hold_steps.value = True
    await browser.open(rig.url)
    await browser.send("Hello", 400)
    await browser.sees("#timing", "first token")
    busy = browser.run("for (const end = Date.now() + 1500; Date.now() < end; );")
    await asyncio.gather(busy, abort_after_the_first_token(rig))
    assert (await browser.sees("#failure", ".+"))[0] == "An operator aborted the request."


async def test_a_script_that_reads_slowly_gets_the_cause_of_an_abort_before_the_cut(rig, browser, monkeypatch):
    monkeypatch.setattr("baton.api.http._responses._BEFORE_CUT_S", 60)  # So that a loaded machine cannot outlast it.
    script = """
        const body = JSON.stringify({ prompt: "Hello", max_tokens: 400, stream: true });
        const headers = { "Content-Type": "application/json" };
        const reader = (await fetch("/v1/completions", { method: "POST", body, headers })).body.getReader();
        for (let text = ""; ; text += new TextDecoder().decode((await reader.read()).value)) {
          if (text.includes("error")) return reader.cancel().then(() => text);
          await new Promise((resolve) => setTimeout(resolve, 400));
        }"""
    rig.dials["decode-0"].hold_steps.value = True
    await browser.open(rig.url)
    text, _ = await asyncio.gather(browser.run(script), abort_after_the_first_token(rig))
    assert "An operator aborted the request." in text


@pytest.mark.slow
async def test_a_frozen_node_keeps_its_row_and_the_cluster_is_degraded_until_it_is_back(rig, browser):
    async with rig.registry.etcd.connect() as client:
        await client.put(*rig.registry.encode(Claim(id="prefill-0", host="host")))
    await browser.open(rig.url)
    await browser.sees("#health", "serving")
    rig.signal("prefill-0", signal.SIGSTOP)
    await browser.sees("#health", "degraded")
    await browser.sees("#problems", "prefill-0: it has stopped answering")
    assert re.match(r"prefill-0\s+unavailable", await browser.text("#nodes"))
    assert await browser.text("#health") == "degraded"
    await rig.restart("prefill-0")
    await browser.sees("#health", "serving")


async def test_with_its_only_decode_node_drained_the_page_says_to_resume_it(rig, browser):
    await rig.admin("Drain", id="decode-0")
    await browser.open(rig.url)
    await browser.sees("#notice", "decode-0 is drained.*baton admin resume decode-0")
    assert await browser.text("#health") == "drained"
    await rig.admin("Resume", id="decode-0")
    await browser.sees("#health", "serving")


async def test_the_planners_decisions_are_shown_newest_first_and_as_text(rig, browser):
    decisions = PlannerDecision(0, 1, 2, "Growing"), PlannerDecision(60, 2, 1, MARKUP)
    record = PlannerRecord(leader="controller-0", prefill=2, decode=1, notes=("No room.",), decisions=decisions)
    await browser.open(rig.url)
    rig.server.controller.planned = record
    await browser.sees("#wanted", "controller-0 wants 2 prefill, 1 decode")
    assert await browser.text("#planner-notes") == "No room."
    assert re.search(f"{re.escape(MARKUP)}.*Growing", await browser.text("#decisions"), re.DOTALL)


async def test_selected_text_stays_selected_while_its_row_changes(rig, browser):
    await browser.open(rig.url)
    await browser.sees("#nodes", "decode-0")
    await browser.run("getSelection().selectAllChildren(document.querySelector('#nodes td:last-child'))")
    await rig.matches_reference(prompt(40), 3)
    await rig.admin("Drain", id="prefill-0")
    await browser.sees("#nodes tr", "drained")
    assert await browser.run("return String(getSelection()).trim()") == (await rig.nodes())["prefill-0"]["address"]


async def test_the_page_keeps_polling_under_the_key_form_and_keeps_what_was_typed(make_rig, browser):
    async with make_rig(api_key="sesame") as rig:
        await browser.open(rig.url)
        await browser.sees("#health", "locked")
        await browser.type("#key", "ses")
        await rig.server.stop()
        await browser.sees("#health", "away")
        rig.server = rig.make_server(0, rig.settings)
        await rig.server.start()
        await browser.sees("#health", "locked")
        assert await browser.run("return [document.activeElement.id, document.activeElement.value]") == ["key", "ses"]


async def test_the_open_page_holds_no_data_and_asks_for_the_key(make_rig, browser):
    async with make_rig(api_key="sesame") as rig:
        async with rig.open("GET", "/", headers={"Authorization": ""}) as reply:
            assert (reply.status, "acme" in await reply.text()) == (200, False)
            assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        await browser.open(rig.url)
        await browser.sees("#login", "API key")
        await browser.type("#key", "wrong\n")
        await browser.sees("#key-error", "refused")
        assert "decode-0" not in await browser.text("body")
        await browser.type("#key", " sesame \n")
        await browser.sees("#nodes", "decode-0")
        await browser.send("Hello", 1)
        await browser.sees("#timing", "all 1 after")


async def test_the_page_says_when_the_controller_is_away_and_counts_afresh_after_its_restart(rig, browser):
    await rig.matches_reference(prompt(9), 300)
    await browser.open(rig.url)
    await browser.sees("#output figcaption", "^0 /s")
    await rig.server.stop()
    await browser.sees("#notice", "does not answer")
    rig.server = rig.make_server(0, rig.settings)
    await rig.server.start()
    await browser.sees("#health", "serving")
    await browser.sees("#output figcaption", "^0 /s")
    assert not await browser.text("#notice")
    # A negative rate would have bent the line.
    assert await browser.run("return document.querySelector('#output .line').getBBox().height") == 0


async def test_without_metrics_and_on_a_phone_it_still_shows_nodes_and_their_problems(make_rig, browser):
    async with make_rig(enable_metrics=False) as rig:
        rig.start_node("decode-1", fingerprint=msgspec.structs.replace(FINGERPRINT, dtype="other"))
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        await browser.open(rig.url)
        await browser.sees("#problems", "decode-1: .*dtype")
        await browser.sees("#no-metrics", "--no-enable-metrics")
        assert not await browser.text("#plots")
        assert await browser.run("return document.documentElement.scrollWidth") <= 360
        browser.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


async def test_the_page_works_behind_a_path_prefix(rig, browser):
    async def forward(request):
        async with rig.open("GET", request.match_info["path"] or "/") as reply:
            return web.Response(body=await reply.read(), headers=reply.headers)

    proxy = web.Application()
    proxy.router.add_get("/team/llm{path:.*}", forward)
    runner = web.AppRunner(proxy)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        for prefix in "/team/llm", "/team/llm/":
            await browser.open(f"http://127.0.0.1:{runner.addresses[0][1]}{prefix}")
            await browser.sees("#nodes", "decode-0")
    finally:
        await runner.cleanup()


async def test_only_a_page_on_an_allowed_origin_can_read_a_stream(make_rig, driver):
    script = """
        const headers = {Authorization: "Bearer k", "Content-Type": "application/json", "X-Sdk": "1"};
        const body = JSON.stringify({prompt: "hi", stream: true});
        return fetch(arguments[0], {method: "POST", headers, body}).then(
            async reply => [reply.headers.has("x-request-id"), (await reply.text()).slice(-8)], error => error.name);
    """

    async def blank(_):
        return web.Response(content_type="text/html")

    browser = Browser(driver)
    async with RawTestServer(blank) as allowed, RawTestServer(blank) as other:
        origins = [f"http://127.0.0.1:{site.port}" for site in (allowed, other)]
        async with make_rig(api_key="k", allowed_origins=origins[0]) as rig:
            for origin, expected in zip(origins, ([True, "[DONE]\n\n"], "TypeError"), strict=True):
                await browser.open(origin)
                assert await browser.run(script, f"{rig.url}/v1/completions") == expected
    driver.get_log("browser")  # It has the refusal, which must not fail another test.


STREAM_FROM_ELSEWHERE = """
window.outcome = ""; window.received = "";
const headers = {"Authorization": "Bearer k", "Content-Type": "application/json"};
const body = JSON.stringify({prompt: "hi", max_tokens: 8, ignore_eos: true, stream: true});
fetch(arguments[0], {method: "POST", headers, body}).then(async reply => {
    for await (const text of reply.body.pipeThrough(new TextDecoderStream())) received += text;
}).then(() => outcome = "done", () => outcome = "blocked");
"""


async def test_a_page_on_an_allowed_origin_streams_and_one_on_another_cannot(make_rig, driver):
    async def blank(_):
        return web.Response(text="<title>App</title>", content_type="text/html")

    browser, app = Browser(driver), web.Application()
    app.router.add_get("/", blank)
    async with (
        TestServer(app) as allowed,
        TestServer(app) as other,
        make_rig(api_key="k", allowed_origins=str(allowed.make_url("/"))) as rig,
    ):
        rig.dials["decode-0"].hold_steps.value = True
        await browser.open(str(allowed.make_url("/")))
        await browser.run(STREAM_FROM_ELSEWHERE, f"{rig.url}/v1/completions")
        assert "[DONE]" not in await until(lambda: browser.run("return received"))
        rig.dials["decode-0"].hold_steps.value = False
        assert await until(lambda: browser.run("return outcome")) == "done"
        assert (await browser.run("return received")).count("data: ") == 9
        await browser.open(str(other.make_url("/")))
        await browser.run(STREAM_FROM_ELSEWHERE, f"{rig.url}/v1/completions")
        assert await until(lambda: browser.run("return outcome")) == "blocked"
    assert any("CORS" in entry["message"] for entry in driver.get_log("browser"))
