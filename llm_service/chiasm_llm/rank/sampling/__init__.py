"""From logits to tokens: penalties, grammars and the sampler. Only rank 0 runs these."""
