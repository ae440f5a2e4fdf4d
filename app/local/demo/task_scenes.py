"""Every accepted task is delivered. Each scene returns its conclusion, or raises `NotObserved`."""

import asyncio
from collections import Counter
from typing import Any

import psycopg

from app.local.demo.stage import Scene, require, until

BATCH = 20


async def tasks_run(scene: Scene) -> str:
    await _register_target(scene)
    tasks = await _submit(scene, ["ebb", "and", "flow"])
    scene.say(f"submitted {len(tasks)} tasks, for an agent that answers in capitals")
    results = [await scene.stage.result(task) for task in tasks]
    require(results == ["EBB", "AND", "FLOW"], f"the results were {results}")
    return f"all succeeded: {' '.join(results)}"


async def orphan_is_recovered(scene: Scene) -> str:
    await _register_target(scene)
    insert = "INSERT INTO ebbtide.tasks (target, prompt) VALUES (%s, 'found') RETURNING id"
    task = await _sql(scene, insert, scene.sandbox.name)
    scene.say("inserted a task with plain SQL, and told nobody")
    result = await scene.stage.result(task)
    require(scene.sandbox.runs() == ["found"], f"the sandbox ran {scene.sandbox.runs()}")
    return f"the hub recovered the orphan, and it ran once: {result}"


async def worker_is_killed(scene: Scene) -> str:
    sandbox, worker = scene.sandbox, scene.stage.stack.children["worker"]
    prompts = [f"task {number}" for number in range(2 * BATCH)]
    await _register_target(scene)

    sandbox.sleep()  # Deliveries hang on a stopped sandbox, so the kill is sure to catch some.
    tasks = await _submit(scene, prompts[:BATCH])
    claimed = "SELECT count(*) FROM ebbtide.outbox WHERE task = ANY(%s::uuid[]) AND fence > 0"
    in_flight = await until("deliveries to start", lambda: _sql(scene, claimed, tasks))
    worker.kill()
    sandbox.wake()
    scene.say(f"kill -9 on the worker (pid {worker.pid}), {in_flight} deliveries in flight")

    tasks += await _submit(scene, prompts[BATCH:])
    scene.say(f"{BATCH} more tasks were accepted with no worker alive")
    scene.stage.stack.tend(lambda _: None)
    require(worker.running, "the worker was not restarted")
    scene.say(f"the supervisor started a new worker (pid {worker.pid})")

    results = [await scene.stage.result(task) for task in tasks]
    require(results == [prompt.upper() for prompt in prompts], f"the results were {results}")
    runs = Counter(sandbox.runs())
    require(runs == Counter(prompts), f"the sandbox's runs were {runs}")
    return f"{len(results)} tasks succeeded in {runs.total()} runs: none lost, none run twice"


async def _register_target(scene: Scene) -> None:
    await scene.stage.api("PUT", f"targets/{scene.sandbox.name}", **scene.sandbox.executor)


async def _submit(scene: Scene, prompts: list[str]) -> list[str]:
    tasks = [{"target": scene.sandbox.name, "prompt": prompt} for prompt in prompts]
    accepted = await scene.stage.api("POST", "tasks/batch", tasks=tasks)
    return [task["id"] for task in accepted["tasks"]]


async def _sql(scene: Scene, statement: str, *parameters: object) -> Any:
    """The first value of the statement's answer."""

    def run() -> Any:
        with psycopg.connect(scene.stage.stack.settings.database_url) as database:
            return database.execute(statement, parameters).fetchall()[0][0]

    return await asyncio.to_thread(run)
