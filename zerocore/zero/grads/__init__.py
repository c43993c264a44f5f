"""The one gradient path: from `parameter.grad`, through a reduce-scatter, to the shard."""
