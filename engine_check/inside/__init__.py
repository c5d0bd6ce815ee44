"""The part that runs in the engines' environment. It imports nothing of moeplan."""
