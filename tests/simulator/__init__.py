"""The real engines, output actors and ingress clients, on a fake model, clock and network.

python -m tests.simulator --seeds 100000    checks that many seeds
python -m tests.simulator --seed 17         replays one, and prints what happened
"""
