"""Streaming a `forward` that looks across time, by recording its torch calls and replaying them with state.

`recording` notes the calls, and `survey` finds each value's time axis, rate and length from several
recordings. `program` replays the calls on one piece of a stream, with the rules in `windows`, `totals`,
`attention` and `recurrent` for those that need earlier frames, and `framewise` for the rest. `timeline` holds
what the rules share.
"""
