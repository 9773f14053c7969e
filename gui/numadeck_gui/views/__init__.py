"""The tabs under the charts."""
