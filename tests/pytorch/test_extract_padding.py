"""The oracle is each sample run alone through the model, without padding.

Running samples one at a time warns, so a test that expects no warning shows that batches ran.
"""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import TensorDataset

import featurestore as fst

# In batches of four, the first has no padding, and as many steps as rows and features.
LENGTHS = [4, 4, 4, 4, 2, 4, 1, 3, 4, 2, 3]
TEXTS = [(torch.arange(length) * (row + 1)) % 7 + 1 for row, length in enumerate(LENGTHS)]
POOLS = {
    "mean": lambda steps: steps.mean(0),
    "max": lambda steps: steps.amax(0),
    "first": lambda steps: steps[0],
    "last": lambda steps: steps[-1],
}
torch.manual_seed(0)
TABLE = torch.randn(8, 4) + torch.eye(8)[0, :, None] * 100


def close(stored, expected):
    np.testing.assert_allclose(stored, expected.detach().numpy(), atol=2e-5, strict=True)


def slow(cause):
    return pytest.warns(UserWarning, match=f"{cause}.*one at a time")


def padded(rows, side="right"):
    values = pad_sequence(list(rows), batch_first=True, padding_side=side)
    ones = [torch.ones(len(row), dtype=torch.long) for row in rows]
    return values, pad_sequence(ones, batch_first=True, padding_side=side)


def collate(side="right"):
    return lambda rows: dict(zip(("input_ids", "attention_mask"), padded(rows, side), strict=True))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def assert_as_alone(path, model, dataset, expected, **options):
    """Store the model's output ragged and under each pool. `expected` has the steps of each row."""

    def forward(model, inputs):
        return dict.fromkeys(["x", *POOLS], options_forward(model, inputs))

    if options_forward := options.pop("forward", None):
        options["forward"] = forward
    else:
        options["layers"] = dict.fromkeys(["x", *POOLS], options.pop("layer", ""))
    options = {"batch_size": 4, "pool": {how: how for how in POOLS}, "ragged": "x"} | options
    store = fst.torch.extract(model, dataset, path, **options)
    assert len(store) == len(expected)
    for row, steps in enumerate(expected):
        close(store["x"][row], steps)
        for how, pool in POOLS.items():
            close(store[how][row], pool(steps))
    return store


def test_the_mean_leaves_out_the_padding(path):
    table = torch.tensor([[100.0], [1.0], [3.0]])
    model = Apply(lambda input_ids, attention_mask: table[input_ids])
    ids = torch.tensor([[1, 2, 0, 0]])
    dataset = TensorDataset(ids, (ids > 0).long(), torch.tensor([7]))
    assert fst.torch.extract(model, dataset, path, pool="mean")["x"][:].tolist() == [[2.0]]


MASKS = {
    "positional": (lambda ids, attention_mask: TABLE[ids], lambda ids, m: (ids, m, 0)),
    "unnamed": (lambda a, b: TABLE[a], lambda ids, m: (ids, m.float(), 0)),
    "unnamed, true at padding": (lambda a, b: TABLE[a], lambda ids, m: (ids, m == 0, 0)),
    "first": (lambda mask, ids: TABLE[ids], lambda ids, m: (m, ids, 0)),
    "after types": (lambda a, b, c: TABLE[a], lambda ids, m: (ids, 0 * m, m, 0)),
    "torch's": (lambda ids, src_key_padding_mask: TABLE[ids], lambda ids, m: (ids, m == 0, 0)),
    "fairseq's": (lambda ids, padding_mask: TABLE[ids], lambda ids, m: (ids, m == 0, 0)),
    "Keras's": (lambda ids, padding_mask: TABLE[ids], lambda ids, m: (ids, m == 1, 0)),
    "additive": (lambda ids, attn_mask: TABLE[ids], lambda ids, m: (ids, m.float().log(), 0)),
    "broadcast": (lambda ids, mask: TABLE[ids], lambda ids, m: (ids, m[None, None], 0)),
    "pairs": (lambda ids, attention_mask: TABLE[ids], lambda i, m: (i, m.outer(m)[None], 0)),
    "causal pairs": (lambda ids, mask: TABLE[ids], lambda i, m: (i, m.outer(m).tril(), 0)),
    "keyword": (lambda ids, mask: TABLE[ids], lambda ids, m: {"ids": ids, "mask": m}),
    "unused": (lambda ids: TABLE[ids], lambda ids, m: {"ids": ids, "attention_mask": m}),
    "nested": (
        lambda text, other: TABLE[text["ids"]],
        lambda ids, m: ({"ids": ids, "attention_mask": m}, torch.ones(3), 0),
    ),
    "lengths": (lambda ids, lengths: TABLE[ids], lambda ids, m: (ids, m.sum(), 0)),
    "unnamed lengths": (lambda a, b: TABLE[a], lambda ids, m: (ids, int(m.sum()), 0)),
    "fractions": (lambda ids, wav_lens: TABLE[ids], lambda ids, m: (ids, m.float().mean(), 0)),
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("form", MASKS)
def test_however_the_mask_arrives(path, form, side):
    function, sample = MASKS[form]
    samples = [sample(*pair) for pair in zip(*padded(TEXTS, side), strict=True)]
    assert_as_alone(path, Apply(function), samples, [TABLE[ids] for ids in TEXTS])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("arrange", "steps"),
    [
        (lambda t: t.transpose(0, 1), lambda t: t),
        (lambda t: t.transpose(1, 2), lambda t: t),
        (lambda t: t[..., 0], lambda t: t[..., 0]),
        (lambda t: t.unflatten(2, (2, 2)), lambda t: t.unflatten(1, (2, 2))),
    ],
    ids=["time first", "channels first", "one value a step", "heads"],
)
def test_whatever_the_shape_of_the_output(path, arrange, steps, side):
    model = Apply(lambda input_ids: arrange(TABLE[input_ids]))
    assert_as_alone(path, model, TEXTS, [steps(TABLE[t]) for t in TEXTS], collate_fn=collate(side))


def test_an_output_without_steps_is_not_cut_because_its_width_is_theirs(path):
    model = Apply(lambda input_ids, attention_mask: TABLE[input_ids[:, 0]])
    store = fst.torch.extract(model, TEXTS, path, collate_fn=collate(), pool="mean")
    close(store["x"][:], torch.stack([TABLE[ids[0]] for ids in TEXTS]))


def test_attention_maps_are_pooled_over_real_pairs_and_cannot_be_ragged(tmp_path):
    model = Apply(lambda input_ids: (TABLE[input_ids] @ TABLE[input_ids].mT)[:, None])
    store = fst.torch.extract(model, TEXTS, tmp_path / "a", collate_fn=collate(), pool="mean")
    close(store["x"][:], torch.stack([model(ids[None]).mean()[None] for ids in TEXTS]))
    with pytest.raises(fst.SchemaError, match="varies in one"):
        fst.torch.extract(model, TEXTS, tmp_path / "b", collate_fn=collate(), ragged="x")


def test_padded_samples_in_batches_of_one(path):
    model = Apply(lambda ids, attention_mask: TABLE[ids].cumsum(1).mT)
    dataset = TensorDataset(*padded(TEXTS[::-1], "left"), torch.zeros(len(TEXTS)))
    assert_as_alone(path, model, dataset, [TABLE[t].cumsum(0) for t in TEXTS[::-1]], batch_size=1)


@pytest.mark.parametrize("layer", ["", "layers.0"])
def test_the_transformer_of_torch(path, layer):
    warnings.filterwarnings("ignore", ".*nested tensors")
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(block, 2).eval()
    ids, mask = padded(TEXTS)
    samples = [
        {"src": TABLE[i], "src_key_padding_mask": m == 0} for i, m in zip(ids, mask, strict=True)
    ]
    expected = [model.get_submodule(layer)(TABLE[ids][None])[0] for ids in TEXTS]
    assert_as_alone(path, model, samples, expected, layer=layer)


def test_a_mask_with_gaps(path):
    ids, mask = torch.tensor([[1, 2, 3, 4]] * 2), torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1]])
    model = Apply(lambda ids, attention_mask: TABLE[ids])
    dataset = TensorDataset(ids, mask, torch.zeros(2))
    assert_as_alone(path, model, dataset, [TABLE[[1, 3]], TABLE[[2, 4]]])


@pytest.mark.parametrize(
    "other",
    [[0, 0, 1, 1], [0, 1, 1, 0], 2],
    ids=["token types", "a span", "a class"],
)
def test_what_only_looks_like_a_mask_or_lengths_cuts_nothing(path, other):
    samples = [(ids, torch.tensor(other), 0) for ids in TEXTS[:4]]
    assert_as_alone(path, Apply(lambda a, b: TABLE[a]), samples, [TABLE[t] for t in TEXTS[:4]])


def test_a_number_that_reaches_into_an_image_s_blank_border_is_no_length(path):
    images = nn.functional.pad(torch.rand(5, 1, 6, 6), (3, 3, 3, 3))
    times = torch.tensor([1, 4, 2, 7, 10])
    model = Apply(lambda image, time: image.mean((2, 3)) + time[:, None])
    store = fst.torch.extract(model, TensorDataset(images, times, times), path, batch_size=4)
    close(store["x"][:], model(images, times))


def test_a_causal_mask_with_as_many_steps_as_the_batch_has_rows_is_no_padding(path):
    class Causal(nn.TransformerEncoderLayer):
        def causally(self, ids):
            return self(TABLE[ids], nn.Transformer.generate_square_subsequent_mask(ids.shape[1]))

    model, ids = Causal(4, 2, 8, batch_first=True).eval(), torch.stack(TEXTS[:4] * 2)
    assert_as_alone(path, model, ids, model.causally(ids), forward=Causal.causally)


def test_a_mask_in_the_place_of_the_target_is_refused(path):
    model = Apply(lambda input_ids, attention_mask=None: TABLE[input_ids])
    with pytest.raises(ValueError, match="looks like the model's 'attention_mask'"):
        fst.torch.extract(model, TensorDataset(*padded(TEXTS)), path, pool="mean")


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_mask_that_is_made_in_forward(tmp_path, side):
    model = Apply(lambda input_ids, attention_mask: TABLE[input_ids])
    expected, texts = [TABLE[t] for t in TEXTS], ["".join(map(str, t.tolist())) for t in TEXTS]

    def tokenizing(model, texts):
        return model(**collate(side)([torch.tensor(list(map(int, text))) for text in texts]))

    assert_as_alone(tmp_path / "a", model, texts, expected, forward=tokenizing)
    ids = padded(TEXTS, side)[0]
    assert_as_alone(tmp_path / "b", model, ids, expected, forward=lambda m, x: m(x, x > 0))


def test_a_model_that_pads_text_and_shows_no_mask(path):
    model = Apply(lambda texts: TABLE[padded([torch.tensor(eval(t)) for t in texts])[0]])
    with slow("shows no mask"):
        assert_as_alone(path, model, [str(t.tolist()) for t in TEXTS], [TABLE[t] for t in TEXTS])


def test_positions_under_left_padding_still_run_in_batches(path):
    sizes = []

    def positional(input_ids, attention_mask):
        sizes.append(len(input_ids))
        return TABLE[input_ids] + torch.arange(input_ids.shape[1])[:, None]

    expected = [positional(ids[None], None)[0] for ids in TEXTS] * 10
    sizes.clear()
    assert_as_alone(path, Apply(positional), TEXTS * 10, expected, collate_fn=collate("left"))
    assert sizes.count(1) < 15


def test_a_model_that_needs_its_left_padding_keeps_it(path):
    model = Apply(lambda input_ids, attention_mask: TABLE[input_ids][:, -1])
    store = fst.torch.extract(model, TEXTS, path, collate_fn=collate("left"))
    close(store["x"][:], torch.stack([TABLE[ids[-1]] for ids in TEXTS]))


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions_whose_frames_change_with_padding(path, stride):
    conv = nn.Sequential(nn.Conv1d(1, 4, 3, stride, padding=1), nn.GroupNorm(1, 4))
    model = Apply(lambda audio, lengths: conv(audio))
    clips = [torch.randn(length) for length in (8, 8, 8, 8, 30, 9, 17, 16, 5)]

    def batch(clips):
        return {"audio": padded(clips)[0][:, None], "lengths": [len(clip) for clip in clips]}

    with slow("Padding changes"):
        expected = [conv(clip[None, None])[0].T for clip in clips]
        assert_as_alone(path, model, clips, expected, collate_fn=batch)


def test_an_effect_that_shows_only_with_much_padding(path):
    def leaking(input_ids, attention_mask):
        return TABLE[input_ids] + ((attention_mask == 0).sum(1) > 2)[:, None, None]

    texts = [TEXTS[0], TEXTS[7]] * 2 + TEXTS[4:8]
    with slow("Padding changes"):
        assert_as_alone(
            path, Apply(leaking), texts, [TABLE[t] for t in texts], collate_fn=collate()
        )


def test_a_function_as_pool_sees_no_padding(path):
    model, options = Apply(lambda input_ids: TABLE[input_ids]), {"collate_fn": collate()}
    with slow("Padding changes"):
        store = fst.torch.extract(model, TEXTS, path, pool=lambda t: t.mean(1), **options)
    close(store["x"][:], torch.stack([TABLE[ids].mean(0) for ids in TEXTS]))


def test_a_model_with_a_fixed_number_of_steps(tmp_path):
    dataset = TensorDataset(*padded(TEXTS), torch.zeros(len(TEXTS)))
    same = Apply(lambda ids, mask: TABLE[ids].reshape(len(ids), 4, 4))
    assert_as_alone(tmp_path / "a", same, dataset, [TABLE[ids] for ids in TEXTS])
    fewer = Apply(lambda ids, mask: TABLE[ids].reshape(len(ids), 2, 8))
    with pytest.raises(fst.SchemaError, match="padding cannot be told"):
        fst.torch.extract(fewer, dataset, tmp_path / "b", pool="mean")


def test_a_whole_column_has_only_the_padding_that_its_samples_have(tmp_path):
    model, (ids, mask) = Apply(lambda input_ids, attention_mask: TABLE[input_ids]), padded(TEXTS)
    store = fst.torch.extract(model, TensorDataset(ids, mask, mask.sum(1)), tmp_path / "a")
    close(store["x"][:], TABLE[ids])
    with pytest.raises(fst.SchemaError, match=r"ragged=\['x'\]"):
        fst.torch.extract(model, TEXTS, tmp_path / "b", collate_fn=collate())


def test_a_sample_with_no_real_step(tmp_path):
    model, texts = Apply(lambda input_ids: TABLE[input_ids]), [TEXTS[0], TEXTS[0][:0]]
    store = fst.torch.extract(model, texts, tmp_path / "a", collate_fn=collate(), ragged="x")
    assert store["x"].lengths.tolist() == [4, 0]
    with pytest.raises(fst.SourceError, match="no real step"):
        fst.torch.extract(model, texts, tmp_path / "b", collate_fn=collate(), pool="last")


def test_two_masks(path):
    def batch(pairs):
        first, second = (collate()(texts) for texts in zip(*pairs, strict=True))
        return first | {f"decoder_{name}": value for name, value in second.items()}

    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    model = Apply(lambda decoder_input_ids: TABLE[decoder_input_ids])
    with slow("cannot be cut off"):
        assert_as_alone(path, model, pairs, [TABLE[t] for t in TEXTS[::-1]], collate_fn=batch)


def test_a_collate_fn_that_pads_with_no_mask(path):
    # The padding begins only after the samples that are all compared.
    texts, model = TEXTS[:1] * 69 + TEXTS, Apply(lambda ids: TABLE[ids])
    with slow("pad with no mask"):
        expected = [TABLE[ids] for ids in texts]
        assert_as_alone(path, model, texts, expected, collate_fn=lambda rows: padded(rows)[0])


def test_packed_sequences_with_time_first(path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 3, bidirectional=True)

        def forward(self, steps, lengths):
            return self.gru(pack_padded_sequence(steps, lengths, enforce_sorted=False))

    def batch(texts):
        return pad_sequence([TABLE[t] for t in texts]), [len(t) for t in texts], [0] * len(texts)

    model = Recurrent()
    expected = [model.gru(TABLE[ids])[0] for ids in TEXTS]
    assert_as_alone(path, model, TEXTS, expected, collate_fn=batch, layer="gru", batch_size=6)


@pytest.mark.parametrize("workers", [0, 1])
def test_kept_entries_and_targets_lose_their_padding(path, workers):
    samples = [{"ids": ids, "text": f"text {row}", "n": row} for row, ids in enumerate(TEXTS)]

    def batch(samples):
        made = collate("left")([sample.pop("ids") for sample in samples])
        return made | {"labels": made["input_ids"] * 2 - 100 * (made["attention_mask"] == 0)}

    store = fst.torch.extract(
        Apply(lambda input_ids: TABLE[input_ids]),
        samples,
        path,
        collate_fn=batch,
        num_workers=workers,
        keep=["input_ids", "text", "n"],
        ragged=["x", "y", "input_ids"],
    )
    assert store.columns == ("x", "y", "input_ids", "text", "n")
    for row, ids in enumerate(TEXTS):
        close(store["input_ids"][row], ids)
        close(store["y"][row], ids * 2)
        assert (store["text"][row], store["n"][row]) == (f"text {row}", row)


class TestRealModelClasses:
    @pytest.fixture
    def transformers(self):
        torch.manual_seed(0)
        return pytest.importorskip("transformers")

    @pytest.mark.parametrize("side", ["left", "right"])
    def test_a_causal_language_model(self, tmp_path, transformers, side):
        config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=2, n_head=2)
        model = transformers.GPT2LMHeadModel(config).eval()
        alone = [model(ids[None], output_hidden_states=True) for ids in TEXTS]

        def batch(texts):
            return transformers.BatchEncoding(collate(side)(texts))

        logits, states = [a.logits[0] for a in alone], [a.hidden_states[1][0] for a in alone]
        assert_as_alone(tmp_path / "a", model, TEXTS, logits, collate_fn=batch)
        options = {"collate_fn": batch, "layer": "transformer.h.0", "keep": "input_ids"}
        store = assert_as_alone(
            tmp_path / "b", model, TEXTS, states, ragged=["x", "input_ids"], **options
        )
        assert [row.tolist() for row in store["input_ids"][:]] == [t.tolist() for t in TEXTS]

    @pytest.mark.parametrize("layer", ["encoder", "feature_extractor"])
    @pytest.mark.parametrize("norm", ["group", "layer"])
    def test_wav2vec2(self, path, transformers, norm, layer):
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            conv_dim=(8, 8),
            conv_stride=(5, 2),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            feat_extract_norm=norm,
        )
        model = transformers.Wav2Vec2Model(config).eval()
        prepare = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
        clips = [torch.randn(length).numpy() for length in (200, 200, 200, 198, 330, 90, 25)]

        def batch(clips):
            return prepare(clips, sampling_rate=16_000, padding=True, return_tensors="pt")

        inputs = [batch([clip])["input_values"] for clip in clips]
        if layer == "encoder":
            expected = [model(audio).last_hidden_state[0] for audio in inputs]
        else:
            expected = [model.feature_extractor(audio)[0].T for audio in inputs]
        with slow("Padding changes"):
            assert_as_alone(path, model, clips, expected, collate_fn=batch, layer=layer)

    def test_a_sentence_transformer(self, tmp_path, transformers):
        with warnings.catch_warnings(action="ignore"):
            library = pytest.importorskip("sentence_transformers")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
        transformers.BertModel(config).save_pretrained(tmp_path / "bert")
        (tmp_path / "bert" / "vocab.txt").write_text("\n".join(words))
        model = library.SentenceTransformer(str(tmp_path / "bert"), local_files_only=True)
        texts = [" ".join(words[4 + number] for number in ids) for ids in TEXTS]
        options = {"collate_fn": model.preprocess, "batch_size": 4}

        store = fst.torch.extract(model, texts, tmp_path / "a", keep="text", **options)
        assert store["text"][:].tolist() == texts
        close(store["x"][:], torch.stack([model.encode(t, convert_to_tensor=True) for t in texts]))
        layers = {"tokens": "0", "pooled": "1"}
        both = fst.torch.extract(
            model, texts, tmp_path / "b", layers=layers, ragged="tokens", **options
        )
        np.testing.assert_allclose(both["pooled"][:], store["x"][:], atol=1e-5)
        tokens = [model.encode(text, output_value="token_embeddings") for text in texts]
        assert_as_alone(tmp_path / "c", model, texts, tokens, **options)
