"""The wav2vec 2.0 example, on speech from a published synthesiser that graphc itself runs."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile

import graphc
from tests.optional import downloaded
from tests.support import ROOT, run_python

EXAMPLE = ROOT / "examples/transcribe.py"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = {"GOOD MORNING": "ɡˈʊd mˈɔːɹnɪŋ.", "THE NIGHT IS VERY COLD": "ðə nˈaɪt ɪz vˈɛɹi kˈoʊld."}  # noqa: RUF001


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    downloaded("facebook/wav2vec2-base-960h", "model.safetensors")
    settings = json.loads(Path(downloaded(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    speak, folder = graphc.onnx.load(downloaded(*VOICE)).function(), tmp_path_factory.mktemp("clips")
    for number, (words, phonemes) in enumerate(PHONEMES.items()):
        ids = [own for c in f"^{phonemes}$" for own in (settings["phoneme_id_map"][c][0], 0)]
        sound = np.pad(speak([ids], [len(ids)], np.float32([0, 1.2, 0])).ravel(), 4000)
        soundfile.write(
            folder / f"{number}.wav", np.stack([sound] * 2, 1), settings["audio"]["sample_rate"], "PCM_24"
        )
        (folder / f"{number}.txt").write_text(f"{words.capitalize()}.\r\n", "utf-8-sig")
    return sorted(folder.glob("*.wav"))


def test_it_transcribes(clips):
    printed = run_python(EXAMPLE, *clips, flags="device=cpu").stdout
    assert re.findall(r"wav: (.*)", printed) == list(PHONEMES)


@pytest.mark.sweep
def test_its_logits_are_as_exact_as_those_of_transformers(clips):
    import torch
    from transformers import Wav2Vec2ForCTC

    example = runpy.run_path(EXAMPLE)
    clip, (model, _) = example["read_clip"](clips[0]), example["pretrained"]()
    theirs, x = Wav2Vec2ForCTC.from_pretrained(example["MODEL"]), graphc.tensor.fmatrix()
    single, exact = (
        theirs.to(dtype)(torch.tensor(clip, dtype=dtype)).logits.detach().numpy()[0]
        for dtype in (torch.float32, torch.float64)
    )
    ours = graphc.function([x], model(x), device="cpu")(clip)[:, 0]
    assert abs(ours - exact).max() < 2 * abs(single - exact).max() < 0.01


@pytest.mark.sweep
def test_it_learns_other_words_for_clips_of_different_lengths(clips, tmp_path):
    for clip, words in zip(clips, ["Good mourning", "The night is very gold"], strict=True):
        (tmp_path / clip.name).write_bytes(clip.read_bytes())
        (tmp_path / clip.name).with_suffix(".txt").write_text(words)
    printed = run_python(EXAMPLE, *sorted(tmp_path.glob("*.wav")), "--epochs=8", flags="device=cpu").stdout
    assert re.findall(r"wav: (.*)", printed) == ["GOOD MOURNING", "THE NIGHT IS VERY GOLD"]


def test_it_reads_transcripts_as_people_save_them_and_names_bad_files(tmp_path):
    example, symbols = runpy.run_path(EXAMPLE), [*"_|'ITSO"]
    (path := tmp_path / "clip.txt").write_text("It\u2019s  so!\r\n", "utf-8-sig")
    assert example["read_labels"](path, symbols).tolist() == [[3, 4, 2, 5, 1, 5, 6]]
    for content, message in [(b"so 4", "has 4"), ("so".encode("utf-16"), "not UTF-8")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            example["read_labels"](path, symbols)
    with pytest.raises(ValueError, match="cannot be read as sound"):
        example["read_clip"](path)
