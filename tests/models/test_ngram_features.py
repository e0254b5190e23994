"""The n-gram baseline's TF-IDF features against scikit-learn's."""

import numpy as np
import pyarrow as pa
from sklearn.feature_extraction.text import TfidfVectorizer

from ray_persona.models.ngram import NGram
from ray_persona.tasks import Labels
from tests.factories import make_posts_table


def test_ngram_features_match_scikit_learn():
    posts = [text.rstrip(" .!?:)") for text in make_posts_table(users=3)["text"].to_pylist()]
    settings = NGram.settings_class(characters=3)
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\S+", sublinear_tf=True).fit(posts)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3), sublinear_tf=True).fit(posts)
    character_terms = ["\t" + term for term in characters.get_feature_names_out()]
    vocabulary = [*words.get_feature_names_out(), *character_terms]
    terms_by_post = NGram.extract_terms(settings, pa.array(posts)).to_pylist()
    network = NGram(settings, Labels(["a"]), vocabulary, None)
    post_counts = [sum(term in terms for terms in terms_by_post) for term in vocabulary]
    network.set_term_counts(post_counts, len(posts))
    expected = np.hstack([words.transform(posts).toarray(), characters.transform(posts).toarray()])
    np.testing.assert_allclose(network.extract_features(pa.array(posts)).toarray(), expected, atol=1e-6)
