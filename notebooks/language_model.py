# %% [markdown]
# # What does quantising cost a language model?
#
# We score DistilGPT2 (Hugging Face, Apache 2.0) on the Python language reference, which ships with
# Python as `pydoc_data` (Python Software Foundation). Then we round its weights to 6 bits, and ask
# whether it got worse.
#
# This notebook needs `pip install torch transformers`, and downloads the model from the Hugging
# Face hub. jaxmetrics itself needs neither.

# %%
import copy
from functools import partial
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxmetrics as jm

NAME, LENGTH, BATCH = "distilbert/distilgpt2", 48, 8
torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME).eval()

# %% [markdown]
# One paragraph from each topic makes a sequence, so that the sequences are nearly independent.
# Each position's label is the next token, and -100 marks the padding.

# %%
paragraphs = (max(text.split("\n\n")[:4], key=len) for text in topics.values())
texts = list(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))[:48]
encoded = tokenizer(
    texts, max_length=LENGTH, truncation=True, padding="max_length", return_tensors="pt"
)
targets = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, -100)
labels = jnp.asarray(targets[:, 1:])
batches = [slice(start, start + BATCH) for start in range(0, len(texts), BATCH)]


def run(model, rows):
    inputs = {name: x[rows] for name, x in encoded.items()}
    output = model(**inputs, labels=targets[rows])
    return jnp.asarray(output.logits[:, :-1]), float(output.loss)


# %% [markdown]
# ## Perplexity and accuracy, with intervals by sequence
#
# The first axis is what gets resampled, so these intervals allow for the tokens of a paragraph
# being alike. The accumulator holds a few numbers for each replicate, whatever the vocabulary.

# %%
of_tokens = {"from_logits": True, "ignore_index": -100}
metrics = {
    "perplexity": partial(jm.perplexity, **of_tokens),
    "top 1": partial(jm.accuracy, **of_tokens),
    "top 5": partial(jm.top_k_accuracy, k=5, **of_tokens),
}
logits, losses = zip(*(run(model, rows) for rows in batches), strict=True)
acc = jm.Accumulator.create(metrics, labels[:BATCH], logits[0], n_resamples=2000, key=0)
for rows, scores in zip(batches, logits, strict=True):
    acc = acc.update(labels[rows], scores)
acc.check()
print(acc.intervals())

# %% [markdown]
# The perplexity is `exp` of the model's own loss, once each batch is weighted by its tokens.

# %%
tokens = [int((labels[rows] != -100).sum()) for rows in batches]
own = np.exp(np.average(losses, weights=tokens))
print(f"{acc.scalars()['perplexity']:.3f} here, {own:.3f} by the model, on {sum(tokens):,} tokens")
assert np.isclose(acc.scalars()["perplexity"], own, rtol=1e-4)

# %% [markdown]
# ## Against a quantised copy
#
# The two models' intervals overlap, since some paragraphs are much harder than others. `compare`
# scores both on the same resamples, which takes that out of their difference.

# %%
quantised = copy.deepcopy(model)
for weights in quantised.transformer.h.parameters():
    if weights.ndim == 2:
        step = weights.abs().amax(dim=0) / 31
        weights.copy_((weights / step).round() * step)

predictions = {
    "float32": jnp.concatenate(logits),
    "6 bits": jnp.concatenate([run(quantised, rows)[0] for rows in batches]),
}
print(jm.compare(0, metrics, labels, predictions))
