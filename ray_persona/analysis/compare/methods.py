"""The methods paragraph and the notes of a comparison."""

from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import Any

from ray_persona.analysis.accuracy import describe_missing_accuracy, list_accuracy_results
from ray_persona.analysis.compare.design import MIN_OBSERVATIONS
from ray_persona.analysis.compare.estimation import Estimation, ModelSample
from ray_persona.analysis.compare.regression import CLASSICAL, SMALL_LEVEL_SIZE
from ray_persona.analysis.compare.results import COHENS_D, Row, is_significant
from ray_persona.analysis.compare.variables import MAX_LEVELS, Specification, VariableSource
from ray_persona.analysis.compare.words import WordTests
from ray_persona.analysis.significance import FALSE_DISCOVERY_RATE
from ray_persona.analysis.terms import MIN_WRITERS_PER_WORD
from ray_persona.corpus.columns import format_names
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.users import MIN_PROFILE_WORDS

_MAX_LISTED_LEVELS = 12


def format_title(specification: Specification) -> str:
    """Name the comparison and its controls."""
    by, parts = specification.by, []
    if specification.split_time:
        parts.append(f"Change at {specification.split_label}")
    if by:
        parts.append("by" if parts else "Differences by" if by.levels else "Slopes on")
        parts.append(by.name)
    controls = _join_words(control.name for control in specification.controls)
    return " ".join(parts) + (f", controlling for {controls}" if controls else "")


def get_effect_name(specification: Specification) -> str:
    """Return what the column `effect_size` measures."""
    if specification.by and not specification.levels:
        return "standardised slope"
    return f"{COHENS_D} of the change" if specification.split_time else COHENS_D


def describe_methods(source: VariableSource, estimation: Estimation, words: WordTests | None) -> str:
    """Write the paragraph: the corpus, the models, the sample, the test and the correction."""
    specification, sample = estimation.specification, estimation.largest_sample
    sentences = [*_describe_run(source.run, [sample.name for sample in estimation.samples])]
    sentences += _describe_metadata(source)
    sentences.append(
        "The unit of analysis was the user: post scores were averaged within each user, and every user had "
        "the same weight."
    )
    sentences += describe_samples(estimation)
    sentences += _describe_test(specification, sample)
    if classical_count := sum(row["se_type"] == CLASSICAL for row in estimation.rows):
        sentences.append(
            f"In {classical_count:,} of the tests the classical standard error was used, because it was "
            f"larger, and the score was constant in a level, or skewed with under {SMALL_LEVEL_SIZE} users "
            "in a level."
        )
    sentences.append(_describe_correction(estimation.rows))
    sentences += _describe_skew_sensitivity(estimation.rows)
    if sample.design.length_terms is not None:
        sentences.append("Each test was repeated with mean words per post as a further covariate.")
    if words:
        sentences.append(
            f"The relative frequencies of {words.word_count:,} words, each written by at least "
            f"{MIN_WRITERS_PER_WORD} users, and of {words.category_count:,} lexicon categories "
            f"were tested in the same way, on {words.post_count:,} posts by {words.user_count:,} users, with "
            "the larger of the robust and the classical standard error and with one correction for each kind."
        )
    sentences.append(f"The regressions were fitted with statsmodels {metadata.version('statsmodels')}.")
    return " ".join(sentences)


def describe_group_summaries(run: FinishedRun, name: str, reference: str, rows: list[Row]) -> str:
    """Write the paragraph for Welch's tests on the groups of a --groups-only run."""
    sentences = [
        *_describe_run(run, dict.fromkeys(row["model"] for row in rows)),
        f"Each level of {name} was compared with {reference} by Welch's t-test on the mean of the users' "
        "means. The run has no row about a user, so the groups were taken as independent and no test was "
        "adjusted for post length.",
        _describe_correction(rows),
    ]
    return " ".join(sentences)


def describe_samples(estimation: Estimation) -> Iterator[str]:
    """Give the counts of users and of exclusions, once for all the models that share them."""
    models_by_text: dict[str, list[str]] = {}
    for sample in estimation.samples:
        models_by_text.setdefault(_describe_sample(estimation.specification, sample), []).append(sample.name)
    for text, models in models_by_text.items():
        yield f"For {_join_words(models)}, the {text}" if len(models_by_text) > 1 else f"The {text}"


def list_notes(source: VariableSource, estimation: Estimation) -> list[str]:
    """List the sample's counts, and whatever was not tested."""
    specification, sample = estimation.specification, estimation.largest_sample
    notes = [*describe_samples(estimation), *_describe_metadata(source)]
    notes += _describe_skew_sensitivity(estimation.rows)
    if omitted_levels := sample.design.observations.omitted_levels:
        names = format_names(omitted_levels, 5)
        if source.run.record["options"]["pseudonymise"]:  # a rare value of the metadata could identify a user
            names = f"{len(omitted_levels):,} of the levels"
        notes.append(
            f"Not compared, for having under {MIN_OBSERVATIONS} users with different texts or being beyond "
            f"the largest {MAX_LEVELS}: {names}."
        )
    notes += [f"{model} was not tested. {reason}" for model, reason in estimation.skipped_models.items()]
    if constant_scores := [name for sample in estimation.samples for name in sample.constant_scores]:
        notes.append(
            f"Not tested, because they are constant or fitted exactly: {format_names(constant_scores, 5)}."
        )
    if controls := sample.design.unused_controls:
        notes.append(
            f"Pairing already controls for what is constant within each user: {_join_words(controls)}."
        )
    if sample.design.length_terms is None:
        notes.append(
            "No test is adjusted for post length, which cannot be separated from the compared variable."
        )
    by = specification.by
    if by and by.source != "metadata" and by.name in source.run.record["masked_columns"]:
        notes.append(f"The levels of {by.name} are pseudonyms. Pass --metadata to get their names.")
    return notes


def _describe_run(run: FinishedRun, models: Iterable[str]) -> Iterator[str]:
    record, options = run.record, run.record["options"]
    version = record["versions"]["ray-persona"]
    yield (
        f"We scored {record['posts_scored']:,} posts by {record['users']:,} users with ray-persona"
        f"{f' {version}' if version else ''}."
    )
    if rejected := record["rejected"]:
        reasons = ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in rejected.items())
        yield f"Of {record['rows_read']:,} rows read, we excluded {sum(rejected.values()):,} ({reasons})."
    templates = {
        "since": "posts from {} on",
        "until": "posts before {}",
        "sample": "a {:.4g} fraction of the users",
    }
    filters = [
        *options["where"],
        *(text.format(options[name]) for name, text in templates.items() if options[name]),
    ]
    filters += ["a list of users"] * bool(options["only_users"])
    filters += [f"users with at least {options['min_posts']} posts"] * (options["min_posts"] > 1)
    if filters:
        yield f"The selection was: {'; '.join(filters)}."
    for name in models:
        yield _describe_model(name, record["models"][name])


def _describe_model(name: str, model_record: dict[str, Any]) -> str:
    identifiers = [model_record["architecture"], f"fingerprint {model_record['fingerprint']}"]
    if model_record.get("revision"):  # any other source is a path on the user's machine
        identifiers.insert(0, model_record["source"])
    results = [result.format_result() for result in list_accuracy_results(model_record)]
    accuracy = f"it reaches {_join_words(results)}" if results else describe_missing_accuracy(model_record)
    unit = "user" if model_record["per_user"] else "post"
    return f"The model {name} ({', '.join(identifiers)}) scores each {unit}; {accuracy}."


def _describe_metadata(source: VariableSource) -> Iterator[str]:
    if join := source.metadata:
        counts = len(source.user_ids), join.unmatched_user_count, join.unmatched_row_count
    elif stored := source.run.record["metadata"]:
        counts = len(source.user_ids), stored["unmatched_users"], stored["unmatched_rows"]
    else:
        return
    yield "Of {:,} users, {:,} had no row in the metadata, and {:,} of its rows matched no user.".format(
        *counts
    )


def _describe_sample(specification: Specification, sample: ModelSample) -> str:
    observations = sample.design.observations
    text = f"analysis covered {sample.user_count:,} users"
    if specification.levels:
        sizes = zip(observations.levels[:_MAX_LISTED_LEVELS], observations.level_user_counts, strict=False)
        listed = [f"{specification.levels[index]}: {count:,}" for index, count in sizes]
        text += f" ({', '.join(listed + ['…'] * (len(listed) < len(observations.levels)))})"
    if sample.thin_count:
        text += (
            f", including {sample.thin_count:,} with under {MIN_PROFILE_WORDS} words or with repetitive text"
        )
    text += "."
    if exclusions := _join_words(f"{count:,} {reason}" for reason, count in sample.exclusions.items()):
        text += f" It excluded {exclusions}."
    if observations.independent_count < sample.user_count:
        text += (
            " Users with the same set of texts were merged, which left "
            f"{observations.independent_count:,} independent observations."
        )
    return text


def _describe_test(specification: Specification, sample: ModelSample) -> Iterator[str]:
    design, by = sample.design, specification.by
    observations, outcome = design.observations, "each score"
    if specification.split_time:
        outcome = f"the change in each score, from before {specification.split_label} to then and later"
    if by is None and len(design.terms) == 1:
        yield f"We tested {outcome}, with a paired t-test."
    else:
        regressor = by.name if by else "an intercept"
        if specification.levels:
            regressor += f", with {specification.levels[observations.levels[0]]} as the reference"
        if by and specification.split_time:
            regressor += " (a difference in differences)"
        controls = _join_words(
            control.name for control in specification.controls if control.name not in design.unused_controls
        )
        errors = "standard errors clustered by user" if observations.is_clustered else "HC3 standard errors"
        yield (
            f"We regressed {outcome}{',' * bool(specification.split_time)} on {regressor}"
            f"{f', controlling for {controls}' if controls else ''}, by ordinary least squares with {errors}."
        )
    if specification.levels and observations.level_sizes.min() < SMALL_LEVEL_SIZE:
        yield f"A contrast with under {SMALL_LEVEL_SIZE} users in a level had Welch's degrees of freedom."
    if design.contrast_count > 1:
        yield "The omnibus test was a Wald F-test of all the contrasts."
    yield f"Effect sizes are given as {get_effect_name(specification)}."


def _describe_skew_sensitivity(rows: list[Row]) -> Iterator[str]:
    sensitive_rows = [
        row for row in rows if is_significant(row) and row["p_skew_adjusted"] > FALSE_DISCOVERY_RATE
    ]
    if sensitive_rows:
        scores = list(dict.fromkeys(row["score"] for row in sensitive_rows))
        yield (
            f"In {len(sensitive_rows):,} of the significant tests ({format_names(scores, 5)}), the score was "
            "too skewed for the size of the smaller level, and the classical standard error gave p > "
            f"{FALSE_DISCOVERY_RATE}, so they may be false positives."
        )


def _describe_correction(rows: list[Row]) -> str:
    return (
        f"Tests were two-sided, and the {len(rows):,} p values were corrected by the Benjamini-Hochberg "
        f"procedure at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
    )


def _join_words(words: Iterable[str]) -> str:
    items = list(words)
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
