"""Which of a repository's files a tag names."""

import pytest

from vkgemm._checkpoints.gguf_tags import tagged_file

FILES = [
    *("README.md", "M-BF16.gguf", "M-F16.gguf", "A-mmproj-F16.gguf", "M-IQ4_XS.gguf", "m.q4_k_m.gguf", "M-Q4_K.gguf"),
    *("M-UD-Q4_K_XL.gguf", "Q8_0/M-00002-of-00002.gguf", "Q8_0/M-00001-of-00002.gguf", "mtp-M-Q2_K.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("F16", "M-F16.gguf"),
        ("Q4_K_M", "m.q4_k_m.gguf"),
        ("Q4_K", "M-Q4_K.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("M-BF16.gguf", "M-BF16.gguf"),
    ],
)
def test_a_tag_is_a_whole_word(tag, file):
    assert tagged_file("a/b", FILES, tag) == file


def test_a_folder_may_bear_the_tag():
    assert tagged_file("a/b", FILES, "Q8_0") == "Q8_0/M-00001-of-00002.gguf"


@pytest.mark.parametrize("tag", ["Q4", "Q4_XS", "Q2_K", "Q4.K"])
def test_an_unknown_tag_lists_those_that_exist(tag):
    with pytest.raises(FileNotFoundError, match=r"are 'BF16', 'F16', 'IQ4_XS', 'Q4_K', 'Q4_K_XL', 'Q8_0', 'q4_k_m'$"):
        tagged_file("a/b", FILES, tag)


def test_a_repository_with_no_gguf_file():
    with pytest.raises(FileNotFoundError, match="it has no GGUF model"):
        tagged_file("a/b", ["model.safetensors"], "Q8_0")
