"""The scheduler and its KV blocks. It uses no torch, Ray, asyncio or clock."""
