"""Each method straight from its description: float64 NumPy, no cache, no pages, rows as the papers number them."""

import numpy as np

from tests.support.checkpoints import HEAD, HEADS, KV_HEADS


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Direct:
    gate = 1

    def __init__(self, config, tensors):
        self.config = config.get("transformer_layer_config", config)
        self.w = {name.removeprefix("model."): np.float64(tensor) for name, tensor in tensors.items()}

    def norm(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.w[f"{name}.weight"]

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def heads(self, name, kind, x, positions):
        y = self.linear(f"{name}.self_attn.{kind}_proj", x).reshape(len(x), -1, HEAD)
        if y.shape[1] > HEADS:  # each head's query, and then its gate
            y, self.gate = y[:, ::2], sigmoid(y[:, 1::2])
        if f"{name}.self_attn.{kind}_norm.weight" in self.w:
            y = self.norm(f"{name}.self_attn.{kind}_norm", y)
        if kind != "v" and self.config.get("model_type") != "nemotron_h":
            half = int(HEAD * self.config.get("partial_rotary_factor", 1)) // 2
            speeds = self.config.get("rope_theta", 1e4) ** -(np.arange(half) / half)
            turned = (y[..., :half] + 1j * y[..., half : 2 * half]) * np.exp(1j * positions[:, None, None] * speeds)
            y = np.concatenate([turned.real, turned.imag, y[..., 2 * half :]], -1)
        return y if kind == "q" else y.repeat(HEADS // KV_HEADS, 1)

    def as_cached(self, latent):
        return latent

    def expanded(self, name, x, positions):
        """MLA with no RoPE scaling, and every head's own keys and values."""
        rank, still, turning = (self.config[key] for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"))

        def turn(y):
            angles = positions[:, None, None] * 1e4 ** -(np.arange(0, turning, 2) / turning)
            return (np.ascontiguousarray(y).view(complex) * np.exp(1j * angles)).view(float)

        if self.config["q_lora_rank"]:
            q = self.linear(f"{name}.q_b_proj", self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x)))
        else:
            q = self.linear(f"{name}.q_proj", x)
        q, low = q.reshape(len(x), HEADS, -1), self.linear(f"{name}.kv_a_proj_with_mqa", x)
        kv = self.linear(f"{name}.kv_b_proj", self.as_cached(self.norm(f"{name}.kv_a_layernorm", low[:, :rank])))
        k, v = np.split(kv.reshape(len(x), HEADS, -1), [still], -1)
        k = np.concatenate([k, self.as_cached(turn(low[:, None, rank:])).repeat(HEADS, 1)], -1)
        return np.concatenate([q[..., :still], turn(q[..., still:])], -1), k, v

    def indexed(self, name, x):
        """Which keys each token's indexer keeps. In MTP's later steps, a model may keep those of the first."""
        config, turning = self.config, self.config["qk_rope_head_dim"]
        angles = np.arange(len(x))[:, None, None] * 1e4 ** -(np.arange(0, turning, 2) / turning)
        order = np.arange(turning)
        first, second = order.reshape(-1, 2).T if config["model_type"] == "glm_moe_dsa" else order.reshape(2, -1)

        def turn(y):
            pairs = (y[..., first] + 1j * y[..., second]) * np.exp(1j * angles)
            return np.concatenate([pairs.real, pairs.imag, y[..., turning:]], -1)

        latent = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x))
        q = self.linear(f"{name}.indexer.wq_b", latent).reshape(len(x), config["index_n_heads"], -1)
        k = self.linear(f"{name}.indexer.wk", x)
        k = self.norm(f"{name}.indexer.k_norm", k - k.mean(1, keepdims=True)) + self.w[f"{name}.indexer.k_norm.bias"]
        by_head = np.maximum(turn(q) @ turn(k[:, None])[:, 0].T, 0)
        scores = np.einsum("qh,qhk->qk", self.linear(f"{name}.indexer.weights_proj", x), by_head)
        causal = np.tri(len(x), dtype=bool)
        kept = causal & (np.argsort(np.argsort(np.where(causal, -scores, np.inf))) < config["index_topk"])
        if config.get("index_share_for_mtp_iteration"):
            kept[self.root :] = kept[self.root]
        return kept

    def layer(self, name, residual, attended, mask=None):
        """The last rows of `attended` make the queries, and all of them the keys. Causal unless `mask` says."""
        positions, rows = np.arange(len(attended)), len(residual)
        if "kv_lora_rank" in self.config:
            q, k, v = self.expanded(f"{name}.self_attn", attended, positions)
        else:
            q, k, v = (self.heads(name, kind, attended, positions) for kind in "qkv")
        if "index_topk" in self.config:
            mask = self.indexed(f"{name}.self_attn", attended)
        mask = positions[-rows:, None] >= positions if mask is None else mask
        weights = np.exp(np.einsum("qhd,khd->hqk", q[-rows:], k) / q.shape[-1] ** 0.5) * mask
        out = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v) * self.gate
        x = residual + self.linear(f"{name}.self_attn.o_proj", out.reshape(rows, -1))
        y = self.norm(f"{name}.post_attention_layernorm", x)
        return x + (self.experts if f"{name}.mlp.gate.weight" in self.w else self.mlp)(f"{name}.mlp", y)

    def mlp(self, name, x):
        if f"{name}.gate_proj.weight" not in self.w:
            return self.linear(f"{name}.down_proj", np.maximum(self.linear(f"{name}.up_proj", x), 0) ** 2)
        gate = self.linear(f"{name}.gate_proj", x)
        return self.linear(f"{name}.down_proj", gate * sigmoid(gate) * self.linear(f"{name}.up_proj", x))

    def experts(self, name, x):
        """GLM's and DeepSeek's mixture, a token at a time."""
        if f"{name}.shared_expert_gate.weight" in self.w:
            return self.qwen_experts(name, x)
        out, config = self.mlp(f"{name}.shared_experts", x), self.config
        narrow, widen = (self.w.get(f"{name}.fc{i}_latent_proj.weight", np.eye(x.shape[1])) for i in (1, 2))
        for row, token, scores in zip(out, x @ narrow.T, sigmoid(self.linear(f"{name}.gate", x)), strict=True):
            ranks = (scores + self.w[f"{name}.gate.e_score_correction_bias"]).reshape(config["n_group"], -1)
            ranks[np.sort(ranks)[:, -2:].sum(1).argsort()[: -config["topk_group"]]] = -np.inf
            chosen = ranks.ravel().argsort()[-config["num_experts_per_tok"] :]
            for i in chosen:
                share = config["routed_scaling_factor"] * scores[i] / scores[chosen].sum()
                row += share * widen @ self.mlp(f"{name}.experts.{i}", token)
        return out

    def qwen_experts(self, name, x):
        """The hybrids' mixture. Qwen3.5 stores its experts stacked."""
        out = self.mlp(f"{name}.shared_expert", x) * sigmoid(self.linear(f"{name}.shared_expert_gate", x))
        for i, both in enumerate(self.w.get(f"{name}.experts.gate_up_proj", ())):
            parts = zip(
                ("gate", "up", "down"), (*np.split(both, 2), self.w[f"{name}.experts.down_proj"][i]), strict=True
            )
            self.w |= {f"{name}.experts.{i}.{part}_proj.weight": weight for part, weight in parts}
        for row, token, odds in zip(out, x, np.exp(self.linear(f"{name}.gate", x)), strict=True):
            chosen = odds.argsort()[-self.config["num_experts_per_tok"] :]
            row += sum(odds[i] / odds[chosen].sum() * self.mlp(f"{name}.experts.{i}", token) for i in chosen)
        return out

    def streams(self, tokens):
        """A language model's r_0 .. r_L, and then f, after the final norm."""
        streams = [self.w["embed_tokens.weight"][tokens]]
        for i in range(self.config["num_hidden_layers"]):
            name = f"layers.{i}"
            streams.append(self.layer(name, streams[-1], self.norm(f"{name}.input_layernorm", streams[-1])))
        return [*streams, self.norm("norm", streams[-1])]

    def borrow(self, target, token_map=None):
        """Takes the target's embedding and head where there is none, and returns each logit's target id."""
        vocab = len(target.w["lm_head.weight"])
        ids = np.arange(len(self.w["d2t"])) + np.int64(self.w["d2t"]) if "d2t" in self.w else np.arange(vocab)
        self.w.setdefault("embed_tokens.weight", target.w["embed_tokens.weight"])
        self.w.setdefault("lm_head.weight", target.w["lm_head.weight"][ids])
        if token_map is not None:
            self.w["lm_head.weight"], ids = self.w["lm_head.weight"][token_map], np.array(token_map)
        return ids


def standalone(draft, ids, text, steps, mask=None):
    if mask is not None:
        return draft.linear("lm_head", draft.streams(text + [mask] * (steps - 1))[-1][-steps:])
    logits = []
    for _ in range(steps):
        logits.append(draft.linear("lm_head", draft.streams(text)[-1][-1]))
        text = [*text, ids[logits[-1].argmax()]]
    return np.array(logits)


def eagle(draft, ids, text, steps, taps, third=True, mask=None, normed_residual=False, normed_output=False):
    """`taps` are the target's features for all of `text` but its last token."""
    w, first = draft.w, "midlayer" if "midlayer.hidden_norm.weight" in draft.w else "layers.0"

    def reduce(parts):
        names = ("aux_norm_low", "aux_norm_mid", "aux_norm_high") if "aux_norm_low.weight" in w else None
        if names or "fc_norm.0.weight" in w:
            parts = [draft.norm(names[i] if names else f"fc_norm.{i}", part) for i, part in enumerate(parts)]
        joined = np.concatenate(parts, -1)
        joined = draft.norm("input_norm", joined) if "input_norm.weight" in w else joined
        return draft.linear("fc", joined) if third and "fc.weight" in w else joined

    def run(tokens, h):
        e = w["embed_tokens.weight"][tokens]
        if third:
            normed = draft.norm(f"{first}.hidden_norm", h)
            pair = np.concatenate([draft.norm(f"{first}.input_layernorm", e), normed], -1)
            g = draft.layer(first, normed if normed_residual else h, pair)
        else:
            u = draft.linear("fc", np.concatenate([e, h], -1))
            g = draft.layer(first, u, u)
        for i in range(1, draft.config["num_hidden_layers"]):
            norm = "hidden_norm" if f"layers.{i}.hidden_norm.weight" in w else "input_layernorm"
            g = draft.layer(f"layers.{i}", g, draft.norm(f"layers.{i}.{norm}", g))
        out = draft.norm("norm", g) if "norm.weight" in w else g
        return out if normed_output else g, draft.linear("lm_head", out)

    tokens, h, logits = text[1:], reduce(taps), []
    if mask is not None:
        masks = reduce(np.split(w["mask_hidden"].reshape(1, -1), len(taps), -1)).repeat(steps - 1, 0)
        return run(tokens + [mask] * (steps - 1), np.concatenate([h, masks]))[1][-steps:]
    for _ in range(steps):
        g, rows = run(tokens, h)
        logits.append(rows[-1])
        tokens, h = [*tokens, ids[rows[-1].argmax()]], np.concatenate([h, g[-1:]])
    return np.array(logits)


def mtp_inputs(model, tokens, features):
    name = f"layers.{model.config['num_hidden_layers']}"
    embedded = model.norm(f"{name}.enorm", model.w["embed_tokens.weight"][tokens])
    return np.concatenate([embedded, model.norm(f"{name}.hnorm", features)], -1)


def mtp(model, text, steps, features):
    name, tokens, logits = f"layers.{model.config['num_hidden_layers']}", text[1:], []
    model.root = len(tokens) - 1
    for _ in range(steps):
        u = model.linear(f"{name}.eh_proj", mtp_inputs(model, tokens, features))
        g = model.norm(f"{name}.shared_head.norm", model.layer(name, u, model.norm(f"{name}.input_layernorm", u)))
        logits.append(model.linear("lm_head", g[-1]))
        tokens, features = [*tokens, logits[-1].argmax()], np.concatenate([features, g[-1:]])
    return np.array(logits)


def block_hidden(draft, text, taps, slots, drafts, mask, windows=(None, None), causal=(False, False)):
    context = draft.norm("hidden_norm", draft.linear("fc", np.concatenate(taps, -1)))
    x = draft.w["embed_tokens.weight"][[text[-1]] + [mask] * (slots - 1)]
    distance = len(context) + np.arange(slots)[:, None] - np.arange(len(context) + slots)
    for i, (window, ordered) in enumerate(zip(windows, causal, strict=True)):
        attended = np.concatenate([context, draft.norm(f"layers.{i}.input_layernorm", x)])
        x = draft.layer(f"layers.{i}", x, attended, (distance < (window or np.inf)) & ((distance >= 0) | (not ordered)))
    return draft.norm("norm", x)[-drafts:]


def block_step(draft, hidden, previous, memory):
    """One position's logits and confidence logit, and the next memory."""
    logits, w = draft.linear("lm_head", hidden), draft.w
    if "markov_head.markov_w1.weight" not in w:
        return logits, None, memory
    z = e = w["markov_head.markov_w1.weight"][previous]
    if "markov_head.gate_proj.weight" in w:
        z = sigmoid(draft.linear("markov_head.gate_proj", np.concatenate([hidden, e]))) * e
    elif "markov_head.joint_proj.weight" in w:
        g, a, o = np.split(draft.linear("markov_head.joint_proj", np.concatenate([memory + 0 * e, e, hidden])), 3)
        z, memory = np.tanh(o), sigmoid(g) * memory + (1 - sigmoid(g)) * np.tanh(a)
    odds = None
    if "confidence_head.proj.weight" in w:
        seen = np.concatenate([hidden, e])[: w["confidence_head.proj.weight"].shape[1]]
        odds = draft.linear("confidence_head.proj", seen)[0]
    return logits + draft.linear("markov_head.markov_w2", z), odds, memory


class Convolved(Direct):
    """DFlash2's layers, a slot and a lag at a time."""

    def filter(self, name, side, x, source):
        base = self.w[f"{name}.base_kernel"][side]
        y = np.zeros_like(x)
        for slot, row in enumerate(source):
            corrections = super().linear(f"{name}.kernel_projection", row).reshape(2, len(base), -1)[side]
            for lag in range(min(len(base), slot + 1)):
                y[slot] += (base[lag] + corrections[lag].repeat(len(row) // corrections.shape[1])) * x[slot - lag]
        return y

    def layer(self, name, residual, attended, mask=None):
        context, self.own = np.split(attended, [-len(residual)])
        filtered = self.filter(f"{name}.attention_conv", 0, self.own, self.own)
        return super().layer(name, residual, np.concatenate([context, filtered]), mask)

    def linear(self, name, x):
        y = super().linear(name, x)
        layer = name.removesuffix(".self_attn.o_proj")
        return y if layer == name else self.filter(f"{layer}.attention_conv", 1, y, self.own)

    def mlp(self, name, x):
        return self.filter(f"{name}_conv", 1, super().mlp(name, self.filter(f"{name}_conv", 0, x, x)), x)


def selector_logits(draft, hidden, path, kept):
    """DFlash2's, after `path`, which starts with the root. Tokens that it does not keep get -inf."""
    logits = draft.linear("lm_head", hidden)
    query = draft.w["candidate_selector.predecessor_codebook"][path[-1]]
    query = query * draft.linear("candidate_selector.hidden_projection", hidden)
    pairs = draft.w["candidate_selector.successor_codebook"] @ query
    return np.where(logits >= np.sort(logits)[-kept], logits + pairs, -np.inf)


def domino_logits(draft, hidden, path, uncorrected):
    """Domino's, after `path`, which starts with the root."""
    logits = draft.linear("lm_head", hidden)
    if len(path) <= uncorrected:
        return logits
    of_input, of_state = (np.split(draft.w[f"logit_head.prefix_gru.weight_{x}_l0"], 3) for x in ("ih", "hh"))
    state = np.zeros(len(of_state[0]))
    for x in draft.w["embed_tokens.weight"][list(path)]:
        reset, keep = (sigmoid(of_input[i] @ x + of_state[i] @ state) for i in (0, 1))
        state = keep * state + (1 - keep) * np.tanh(of_input[2] @ x + reset * (of_state[2] @ state))
    code = draft.linear("logit_head.embed_proj.0", np.concatenate([hidden, state]))
    return logits + draft.linear("logit_head.embed_proj.2", code * sigmoid(code))
