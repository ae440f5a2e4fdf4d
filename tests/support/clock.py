"""Moves PostgreSQL's clock, which is the only one that Ebbtide reads."""

from datetime import timedelta

from app.core.durations import parse_duration


class Clock:
    def __init__(self, hub):
        self.hub = hub
        self.offset = timedelta()

    async def now(self):
        return await self.hub.db.now()

    async def advance(self, span, *, api_up=True):
        """With `api_up=False`, the time passes as an outage."""
        span = parse_duration(span) if isinstance(span, str) else span
        self.offset += span
        await self.hub.db.run(f"""
            CREATE OR REPLACE FUNCTION ebbtide.now() RETURNS timestamptz LANGUAGE sql STABLE
            AS $$ SELECT statement_timestamp() + interval '{self.offset.total_seconds():f} s' $$
        """)
        if api_up:
            await self.hub.db.run("UPDATE ebbtide.api_stamp SET seen_at = ebbtide.now()")
        # Redis's clock cannot move, so its debounce keys are aged by hand.
        for key in await self.hub.redis.keys("ebbtide:debounce:*"):
            await self.hub.redis.pexpire(
                key, await self.hub.redis.pttl(key) - span // timedelta(milliseconds=1)
            )

    async def advance_to(self, moment):
        await self.advance(moment - await self.now())
