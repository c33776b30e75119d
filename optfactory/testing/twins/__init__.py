"""One small model in every framework. A framework is imported when its twin is asked for."""
