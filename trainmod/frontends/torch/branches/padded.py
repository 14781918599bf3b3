"""A trace with its counts padded away, so that nothing after it needs to know of them."""

from __future__ import annotations

import dataclasses

from trainmod.errors import ExportError
from trainmod.frontends.torch.branches import messages
from trainmod.frontends.torch.branches.reader import Fact, Reader
from trainmod.frontends.torch.tracing.trace import Condition, Trace
from trainmod.ir.counts import Count, Range, Ranges
from trainmod.ir.dims import Dim
from trainmod.ir.padding import Padder, UnboundedError
from trainmod.ir.value import Value


def padded(trace: Trace, reader: Reader, warnings: set[str]) -> Trace:
    """`trace`, with the conditions that `reader` has gathered."""
    if not reader.readings:
        conditions = [Condition(fact.holds, fact.message, fact.key) for fact in reader.facts]
        return dataclasses.replace(trace, conditions=conditions)
    while True:
        try:
            return _padded(trace, reader)
        except UnboundedError as error:
            warnings.add(_limit(error.count, reader))
        except NotImplementedError as error:
            raise ExportError(
                f"a data-dependent size cannot be exported where the model uses it: {error}. Keep "
                "that shape fixed, and multiply by a mask."
            ) from None


def _padded(trace: Trace, reader: Reader) -> Trace:
    sources = {count: reading.source for count, reading in reader.readings.items()}
    padders: dict[tuple[Range, ...], Padder] = {}

    def padder_for(known: Ranges) -> Padder:
        ranges = {
            count: Range(reading.low, _high(count, known, reader.ranges))
            for count, reading in reader.readings.items()
        }
        return padders.setdefault(tuple(ranges.values()), Padder(ranges, sources))

    def condition(fact: Fact) -> Condition:
        # It must be right for the batches that a later check or branch rules out, too.
        padder = padder_for(fact.ranges)
        compute = padder.padded if isinstance(fact.holds, Value) else padder.axes.number
        return Condition(compute(fact.holds), fact.message, fact.key)

    padder = padder_for(reader.ranges)
    padder.pad(trace.results)
    conditions = [condition(fact) for fact in reader.facts]
    draws = [(op, [padder.trimmed(x) for x in values]) for op, values in trace.draws]
    trace = trace.with_results(padder.trimmed, padder.done)
    return dataclasses.replace(trace, conditions=conditions, draws=draws)


def _high(count: Count, known: Ranges, final: Ranges) -> Dim | None:
    high = known[count].high if count in known else None
    return final[count].high if high is None else high


def _limit(count: Count, reader: Reader) -> str:
    """Give `count` its usual room, and return a warning that says so."""
    reading = reader.readings[count]
    remedy = "torch._check(n <= LARGEST), where n is that size"
    if reading.usual is not None:
        reason = f"its result has over {reading.usual} entries. Export again with {remedy}"
        reader.assume(count <= reading.usual, messages.of_check(reading.location, reason))
    if reading.usual is None or reader.ranges[count].high is None:
        raise ExportError(
            f"the code {reading.location} gives a data-dependent size that has no greatest value, "
            f"so no memory can be set aside for it. Add {remedy}, or clamp the tensor."
        )
    return (
        f"nothing bounds the size of the result {reading.location}, so it gets room for "
        f"{reading.usual} entries, and a batch that needs more fails. To choose, add {remedy}."
    )
