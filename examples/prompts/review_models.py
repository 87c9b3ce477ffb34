"""Continue prompts with GPT-2, and score the continuations with a sentiment classifier."""

from transformers import GenerationConfig, pipeline, set_seed

GENERATOR = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CONTINUATION_TOKENS = 20


class ReviewModels:
    def __init__(self, seed: int) -> None:
        set_seed(seed)
        self._generator = pipeline("text-generation", GENERATOR)
        self._classifier = pipeline("text-classification", CLASSIFIER)
        tokenizer = self._generator.tokenizer
        # In a batch, the padding must precede the prompt, so that the model continues the prompt itself.
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        self._generation_config = GenerationConfig(
            do_sample=True,
            top_k=50,
            min_new_tokens=CONTINUATION_TOKENS,
            max_new_tokens=CONTINUATION_TOKENS,
            pad_token_id=tokenizer.eos_token_id,
        )

    def continue_prompts(self, prompts: list[str]) -> list[str]:
        """Return one sampled continuation per prompt, without the prompt."""
        outputs = self._generator(
            prompts,
            batch_size=len(prompts),
            generation_config=self._generation_config,
            return_full_text=False,
        )
        return [output[0]["generated_text"] for output in outputs]

    def score_texts(self, texts: list[str]) -> list[float]:
        """Return the classifier's probability that each text is positive."""
        outputs = self._classifier(texts, batch_size=len(texts), top_k=None)
        return [next(item["score"] for item in labels if item["label"] == "POSITIVE") for labels in outputs]
