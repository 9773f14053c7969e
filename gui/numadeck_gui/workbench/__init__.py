"""The Trace, Sweep, Tune, Quality and History tabs, with Bench and the profiles."""
