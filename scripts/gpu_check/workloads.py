"""What the timed parts measure. Each workload runs in zrl, and then in its peers on the same rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..running import Keys
from .models import words, write_model
from .rows import MAX_LENGTH, Lengths, long_lengths, realistic_lengths, write_rows

LORA_RANK = 16
# Both sides sample this many completions for each prompt, in GRPO and in decoding.
SAMPLES = 8
# GRPO's reward is 1 if the completion's first word has an even number, so the rewards of a group differ.
REWARD_PATTERN = r"^\s*w\d*[02468]\b"
DECODING_PROMPT_TOKENS = 128
# Without a real GPU, batches and rows are cut down to this.
SMALL_BATCH, SMALL_ROW_DIVISOR, SMALL_CONTEXT, SMALL_NEW_TOKENS = 2, 16, 256, 8


@dataclass(frozen=True)
class PeerSetting:
    """One way to configure TRL's trainer."""

    micro_batch_size: int
    liger: bool = True
    gradient_checkpointing: bool = False
    # The weights, gradients and moments are all bf16, which loses most of each update but fits on one GPU.
    pure_bf16: bool = False
    # Whether flash-linear-attention may be imported, with which transformers runs DeltaNet on a GPU.
    fla: bool = False

    def describe(self) -> str:
        extras = {"gradient checkpointing": self.gradient_checkpointing, "pure bf16": self.pure_bf16}
        extras["without Liger"] = not self.liger
        extras["with flash-linear-attention"] = self.fla
        chosen = [name for name, is_on in extras.items() if is_on]
        return ", ".join([f"micro-batch size {self.micro_batch_size}", *chosen])


@dataclass(frozen=True)
class Training:
    name: str
    model: str
    peers: tuple[PeerSetting, ...] = ()
    command: str = "dpo"
    # The modules that get an adapter. Without any, every weight is trained.
    lora_targets: str | tuple[str, ...] | None = None
    # The rows in a step. For GRPO they are prompts.
    batch_size: int = 32
    # These steps follow one that warms up. zrl then makes one more, for the trace.
    timed_steps: int = 3
    # With a context, every sequence has this many tokens. Without one, rows have realistic lengths.
    context: int | None = None
    # GRPO's completions have this many tokens, since a random model all but never ends one.
    new_tokens: int = 0
    keys: Keys = field(default_factory=dict)
    recipe: str | None = None
    on_all_gpus: bool = False
    # Peak memory is in run.json only after the export, which is worth the wait unless it is large.
    waits_for_export: bool = True
    # Each process is killed after this long.
    seconds: int = 150
    is_small: bool = False

    @property
    def is_traced(self) -> bool:
        # A trace of GRPO would have every launch of hundreds of decoding steps, which is too much to write.
        return self.command != "grpo"

    @property
    def steps(self) -> int:
        return 1 + self.timed_steps + self.is_traced

    @property
    def max_length(self) -> int:
        return (self.context or MAX_LENGTH) + self.new_tokens

    def small(self) -> "Training":
        return replace(
            self,
            batch_size=min(self.batch_size, SMALL_BATCH),
            timed_steps=1,
            context=self.context and SMALL_CONTEXT,
            new_tokens=min(self.new_tokens, SMALL_NEW_TOKENS),
            is_small=True,
        )

    def write_inputs(self, folder: Path) -> tuple[Path, Path]:
        """Returns the model's folder and the file of rows, which are the same at every call."""
        # A recipe holds some rows out, so it needs those of one more step.
        steps = self.steps + bool(self.recipe)
        if self.context:
            lengths = [long_lengths(self.context)] * (self.batch_size * steps)
        else:
            divisor = SMALL_ROW_DIVISOR if self.is_small else 1
            lengths = [pair.divided_by(divisor) for pair in realistic_lengths(self.batch_size, steps)]
        rows = write_rows(folder / "rows.jsonl", self.command, lengths, words(self.is_small))
        return write_model(self.model, folder, self.is_small), rows


@dataclass(frozen=True)
class Decoding:
    model: str
    batch_size: int
    new_tokens: int = 256
    seconds: int = 120
    is_small: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}, decoding a batch of {self.batch_size}"

    @property
    def samples(self) -> int:
        return min(self.batch_size, SAMPLES)

    def small(self) -> "Decoding":
        return replace(self, new_tokens=SMALL_NEW_TOKENS, is_small=True)

    @property
    def prompt_tokens(self) -> int:
        return DECODING_PROMPT_TOKENS // (SMALL_ROW_DIVISOR if self.is_small else 1)

    def bytes_of_a_step(self, config: Keys) -> float:
        """Returns the bytes that a mean step of a dense model must read: its matrices, and the KV cache."""
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim", hidden // heads)
        cached_width = 2 * config["num_key_value_heads"] * head_dim
        matrices = hidden * (2 * heads * head_dim + cached_width + 3 * config["intermediate_size"])
        # The samples of a prompt share its pages.
        tokens = self.batch_size * (self.prompt_tokens / self.samples + self.new_tokens / 2)
        of_layers = config["num_hidden_layers"] * (matrices + tokens * cached_width)
        return 2 * (of_layers + config["vocab_size"] * hidden)

    def write_inputs(self, folder: Path) -> tuple[Path, Path]:
        lengths = [Lengths(self.prompt_tokens, 0, 0)] * (self.batch_size // self.samples)
        rows = write_rows(folder / "rows.jsonl", "generate", lengths, words(self.is_small))
        return write_model(self.model, folder, self.is_small), rows


def lora(model: str, what: str, *peers: PeerSetting) -> Training:
    return Training(f"{model}, {what}", model, peers, lora_targets="all-linear")


def lora_on_attention(model: str, peer: PeerSetting) -> Training:
    """The targets are named because zrl and PEFT need not agree on whether "all-linear" includes experts."""
    targets = ("q_proj", "k_proj", "v_proj", "o_proj")
    return replace(lora(model, "LoRA DPO", peer), lora_targets=targets, timed_steps=2, seconds=220)


def grpo(workload: Training) -> Training:
    return replace(workload, command="grpo", batch_size=16, timed_steps=2, new_tokens=512)


def checkpointed(micro_batch_size: int) -> PeerSetting:
    return PeerSetting(micro_batch_size, gradient_checkpointing=True)


LLAMA_8B, QWEN_SMALL = "llama-3.1-8b", "qwen3-0.6b"
# Two pairs in a micro-batch pad these rows by 40% and four by 66%, and four hardly fit in 80 GB at this size.
LORA_8B = lora(LLAMA_8B, "LoRA DPO", PeerSetting(2))
GRPO_SMALL = grpo(Training(f"{QWEN_SMALL}, full GRPO", QWEN_SMALL, (PeerSetting(16),)))
FULL_8B_ON_ALL_GPUS = Training(
    f"{LLAMA_8B}, full DPO on all GPUs", LLAMA_8B, on_all_gpus=True, waits_for_export=False, seconds=200
)
RECIPE_8B = Training(
    "recipes/llama8b.toml",
    LLAMA_8B,
    (PeerSetting(4, gradient_checkpointing=True, pure_bf16=True),),
    batch_size=24,
    recipe="recipes/llama8b.toml",
    waits_for_export=False,
    seconds=360,
)

ONE_GPU_RECIPE = "recipes/llama8b-one-gpu.toml"
FLAGSHIP = replace(RECIPE_8B, name=ONE_GPU_RECIPE, recipe=ONE_GPU_RECIPE, peers=(), seconds=190)
FP8 = {"train.matmul_precision": "fp8"}
SFT_4K = replace(
    lora(LLAMA_8B, "LoRA SFT at 4,096 tokens", PeerSetting(1)), command="sft", context=4096, batch_size=8
)
# Its MLP runs in tiles, and the planner offloads its activations if it must.
SFT_128K = replace(
    SFT_4K,
    name=f"{LLAMA_8B}, LoRA SFT at 128k tokens",
    peers=(),
    context=131072,
    batch_size=1,
    timed_steps=1,
    seconds=220,
)

# Each part lists its workloads by importance, since the last are cut off if its time runs out.
TIMED_PARTS: dict[str, list[Training | Decoding]] = {
    "quick": [LORA_8B, Decoding(QWEN_SMALL, 64), replace(GRPO_SMALL, peers=())],
    "speed": [
        replace(LORA_8B, peers=(PeerSetting(2), PeerSetting(4), PeerSetting(2, liger=False))),
        Training("llama-3.2-1b, full DPO", "llama-3.2-1b", (PeerSetting(4), PeerSetting(8))),
        FULL_8B_ON_ALL_GPUS,
    ],
    "recipe": [RECIPE_8B],
    "flagship": [
        FLAGSHIP,
        SFT_4K,
        replace(FLAGSHIP, name=f"{ONE_GPU_RECIPE} in FP8", keys=FP8),
        replace(SFT_4K, name=f"{SFT_4K.name} in FP8", peers=(), keys=FP8),
    ],
    "grpo": [GRPO_SMALL, replace(grpo(lora(LLAMA_8B, "LoRA GRPO", PeerSetting(4))), seconds=200)],
    "decoding": [
        Decoding(LLAMA_8B, 64),
        Decoding(LLAMA_8B, 1),
        Decoding(LLAMA_8B, 256),
        Decoding(QWEN_SMALL, 256),
        Decoding(QWEN_SMALL, 1),
    ],
    "experts": [
        lora_on_attention("qwen3-30b-a3b", checkpointed(4)),
        lora_on_attention("gpt-oss-20b", checkpointed(2)),
    ],
    "hybrid": [
        replace(
            lora("qwen3.5-9b", "LoRA DPO", replace(checkpointed(2), fla=True)), timed_steps=2, seconds=250
        )
    ],
    "long": [
        replace(
            lora(LLAMA_8B, "LoRA DPO at 32k tokens", checkpointed(1)),
            context=32768,
            batch_size=1,
            timed_steps=1,
            seconds=220,
        ),
        SFT_128K,
    ],
    "gemma": [
        replace(lora("gemma4-e2b", "LoRA DPO", PeerSetting(4)), timed_steps=2),
        replace(lora("gemma2-9b", "LoRA DPO", PeerSetting(1), checkpointed(4)), timed_steps=2),
    ],
    "variants": [
        replace(lora(LLAMA_8B, "LoRA SFT", PeerSetting(4)), command="sft"),
        Training(f"{QWEN_SMALL}, full DPO", QWEN_SMALL, (PeerSetting(4),)),
        replace(lora(LLAMA_8B, "LoRA DPO with libtorch's operators"), keys={"train.kernels": "libtorch"}),
        replace(lora(LLAMA_8B, "QLoRA DPO"), keys={"model.quantize": "nf4"}, seconds=200),
    ],
}
