"""How long do the fused kernel and the cascade take?"""
