from magicache.explain import wordings
from magicache.premises import kinds


def test_each_kind_of_premise_has_words_and_no_words_are_left_over():
    assert kinds.BY_NAME.keys() == wordings.BY_KIND.keys()
