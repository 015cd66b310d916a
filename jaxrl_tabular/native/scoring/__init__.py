"""The routines behind the metrics. A greedy policy is valued in one of three ways.

By `elimination` in lanes, where the model allows it; else by `iteration` in lanes; and where that
crawls or there is no discount, by the fallback of its `criteria`. The routines of `one_model` and
`own_models` hand the runs to these. One model is read and ordered once, into its `layout`. Distinct
ones are eliminated as `matrices` if they are small, and otherwise over `unions` of their chains.
"""
