"""Records of no known layout, with columns whose meaning is the same in every tool's export."""

from ray_persona.corpus.platforms.base import (
    DELETED,
    IS_EMPTY,
    PRIVATE,
    REPOST,
    Platform,
    Rule,
    reject_unless,
)

DELETED_LATER_RULE = Rule(DELETED, "_meta.was_deleted_later or was_deleted_later")
MARKER_RULES = (
    Rule(REPOST, "is_retweet or is_repost or is_reblog"),
    Rule(REPOST, "retweet", "true"),  # a number would be a count
    reject_unless(
        REPOST,
        "referenced_tweets.retweeted.id or referenced_posts.reposted.id or referenced_posts.retweeted.id"
        " or retweeted_status or retweeted_status.id_str or retweeted_status.id"
        " or retweeted_id or retweet_status_id or retweeted_user_id",
        IS_EMPTY,
    ),
    Rule(
        REPOST,
        "referenced_tweets or referenced_posts",
        r"""(?s).*["']type["']: ?["'](?:retweeted|reposted)["'].*""",
    ),
    Rule(
        REPOST,
        "sourcetweet_type"  # academictwitteR's tidy tables
        " or referenced_tweets.type or referenced_tweets.0.type"
        " or referenced_posts.type or referenced_posts.0.type",
        "retweeted|reposted",
    ),
    Rule(PRIVATE, "user.protected or author.protected"),
    Rule(PRIVATE, "visibility", "direct|private"),
    DELETED_LATER_RULE,
)
MARKED_RECORDS = Platform(
    name=None, signature=(" or ".join(str(rule.field) for rule in MARKER_RULES),), rules=MARKER_RULES
)
