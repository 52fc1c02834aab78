"""Back ends through which other libraries use aiompi. Each needs its library installed."""
