"""Runs coroutines on the simulator's clock, as the tasks of a process that can be paused and killed."""

import types

from .simulator import Killed


@types.coroutine
def until(arrange):
    """Wait for the call of the function that `arrange` is given. An exception as its argument is raised."""
    return (yield arrange)


class Signal:
    def __init__(self):
        self._waiters = []

    def notify(self):
        waiters, self._waiters = self._waiters, []
        for resume in waiters:
            resume()

    async def wait(self):
        await until(self._waiters.append)


class Tasks:
    """One life of a process."""

    def __init__(self, world, on_kill):
        self._world, self._on_kill = world, on_kill
        self._running = set()
        self.alive, self.paused_until = True, 0.0

    def start(self, coroutine):
        self._running.add(coroutine)
        self._world.later(0, self._step, coroutine, None)

    def _step(self, coroutine, value):
        world = self._world
        if not self.alive:
            return
        if world.now < self.paused_until:
            world.later(self.paused_until - world.now + world.delay(), self._step, coroutine, value)
            return
        try:
            arrange = coroutine.throw(value) if isinstance(value, Exception) else coroutine.send(value)
        except StopIteration:
            self._running.remove(coroutine)
        except Killed:
            self._on_kill()
        else:
            arrange(once(lambda value=None: world.later(0, self._step, coroutine, value)))

    def end(self):
        self.alive = False
        for coroutine in self._running:
            coroutine.close()


def once(function):
    calls = [function]
    return lambda *arguments: calls and calls.pop()(*arguments)
