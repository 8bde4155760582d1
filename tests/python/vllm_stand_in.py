"""A stand-in for the routes of vLLM 0.36 that `generation.server` uses. It samples with transformers.

It keeps the behaviours of vLLM that can make a client wrong. A sampling field that is left out comes from
the model's generation config, log-probs are raw unless the server was started otherwise, most routes exist
only if they were asked for, and cached prefixes outlive a reload of the weights.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from peft import PeftModel

GENERATION_CONFIG = {"temperature": 0.6, "top_k": 3, "top_p": 0.5, "min_p": 0.0, "repetition_penalty": 1.5}
EOS_OF_THE_CONFIG = 70


class Refusal(Exception):
    def __init__(self, status, message=None):
        self.status = status
        self.body = {"error": {"message": message}} if message else {"detail": "Not Found"}


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


class StandIn(ThreadingHTTPServer):
    """Each keyword stands for one of vLLM's flags or variables."""

    request_queue_size = 256

    def __init__(self, path, processed_logprobs=True, dev_mode=True, lora=True, masks=False, api_key=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.path, self.processed_logprobs, self.masks, self.api_key = (
            path,
            processed_logprobs,
            masks,
            api_key,
        )
        self.routes = {"/v1/models": self.list_models, "/v1/completions": self.completions}
        if dev_mode:
            self.routes |= {"/collective_rpc": self.collective_rpc, "/update_weight_version": self.label}
            self.routes["/reset_prefix_cache?reset_running_requests=true"] = self.reset_prefix_cache
        if lora:
            self.routes |= {
                "/v1/load_lora_adapter": self.load_lora,
                "/v1/unload_lora_adapter": self.unload_lora,
            }
        self.routes["/inference/v1/generate"] = self.generate
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.lock = threading.Lock()
        self.calls = []
        # A test sets this to a function of the route, which may raise a Refusal or a ConnectionError.
        self.before_call = lambda route: None
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def restart(self):
        self.models = {"served": load(self.path)}
        self.cached_prefixes = {}
        self.version = "default"

    def label(self, body):
        self.version = body["new_version"]
        return {"success": True}

    def reset_prefix_cache(self, _):
        self.cached_prefixes = {}
        return {"success": True}

    def list_models(self, _):
        return {"data": [{"id": name} for name in self.models]}

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.models["served"] = load(body["kwargs"]["weights_path"])
        return {"results": [None]}

    def load_lora(self, body):
        if body["lora_name"] in self.models and not body.get("load_inplace"):
            raise Refusal(400, "the adapter is loaded already")
        self.models[body["lora_name"]] = PeftModel.from_pretrained(load(self.path), body["lora_path"])
        return "loaded"

    def unload_lora(self, body):
        if not self.models.pop(body["lora_name"], None):
            raise Refusal(404, "no such adapter")
        return "removed"

    def completions(self, body):
        tokens, logprobs, _, reason = self.sample(body, body["prompt"], body)
        choice = {"logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
        choice["token_ids"] = tokens if body.get("return_token_ids") else None
        choice["weight_versions"] = (
            [{"version": self.version}] if body.get("return_weight_versions") else None
        )
        return {"choices": [choice]}

    def generate(self, body):
        if not self.masks:
            raise Refusal(403, "this route is off")
        tokens, logprobs, masks, reason = self.sample(body, body["token_ids"], body["sampling_params"])
        content = [
            {"token_id": token, "logprob": value} for token, value in zip(tokens, logprobs, strict=True)
        ]
        choice = {"token_ids": tokens, "logprobs": {"content": content}, "sampling_mask": masks}
        return {
            "choices": [choice | {"finish_reason": reason, "weight_versions": [{"version": self.version}]}]
        }

    def sample(self, body, prompt, fields):
        fields = GENERATION_CONFIG | fields
        if body["model"] not in self.models:
            raise Refusal(404, "no such model")
        if not 0 <= fields["seed"] < 2**63 or len(fields["stop"]) > 4:
            raise Refusal(400, "a sampling field is out of range")
        if self.masks and fields["top_k"] <= 0:
            raise Refusal(400, "a mask requires top_k > 0")
        # Here a cached prefix stands for the whole model that has computed it.
        key = (body["model"], prompt[0])
        model = self.cached_prefixes.setdefault(key, self.models[body["model"]])
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(fields["repetition_penalty"]),
                transformers.TemperatureLogitsWarper(fields["temperature"]),
                transformers.MinPLogitsWarper(fields["min_p"]),
                transformers.TopKLogitsWarper(fields["top_k"] or 10**9),
                transformers.TopPLogitsWarper(fields["top_p"]),
            ]
        )
        stop_tokens = fields["stop_token_ids"] + ([] if fields.get("ignore_eos") else [EOS_OF_THE_CONFIG])
        random = torch.Generator().manual_seed(fields["seed"])
        tokens, logprobs, masks, cache = [], [], [], None
        while len(tokens) < fields["max_tokens"]:
            with torch.no_grad():
                output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True)
            raw, cache = output.logits[:, -1], output.past_key_values
            scores = processors(torch.tensor([prompt + tokens]), raw)[0]
            tokens.append(torch.multinomial(scores.softmax(0), 1, generator=random).item())
            logprobs.append((scores if self.processed_logprobs else raw[0]).log_softmax(0)[tokens[-1]].item())
            masks.append(scores.isfinite().nonzero()[:, 0].tolist())
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if tokens[-1] in stop_tokens or any(string in text for string in fields["stop"]):
                return tokens, logprobs, masks, "stop"
        return tokens, logprobs, masks, "length"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        try:
            with server.lock:
                server.before_call(self.path)
                has_key = self.headers.get("authorization") == f"Bearer {server.api_key}"
                if server.api_key and not has_key and self.path.startswith(("/v1", "/inference")):
                    raise Refusal(401, "Unauthorized")
                if self.path not in server.routes:
                    raise Refusal(404)
                server.calls.append((self.path, body))
                status, reply = 200, server.routes[self.path](body)
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
        except ConnectionError:
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
