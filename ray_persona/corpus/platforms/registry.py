"""The known platforms, and detection of one from the field names of its records."""

from collections.abc import Sequence

from ray_persona.corpus.platforms.base import Platform, get_inputs
from ray_persona.corpus.platforms.bluesky import BLUESKY_MINET, BLUESKY_VIEW, JETSTREAM
from ray_persona.corpus.platforms.chats import DISCORD, DISCORD_CSV, MESSENGER, TELEGRAM
from ray_persona.corpus.platforms.convokit import CONVOKIT, CONVOKIT_REDDIT
from ray_persona.corpus.platforms.generic import MARKED_RECORDS
from ray_persona.corpus.platforms.mastodon import MASTODON_OUTBOX, MASTODON_STATUS
from ray_persona.corpus.platforms.media import INSTAGRAM, TIKTOK, YOUTUBE
from ray_persona.corpus.platforms.paths import PathIndex
from ray_persona.corpus.platforms.qualtrics import QUALTRICS
from ray_persona.corpus.platforms.reddit import REDDIT, REDDIT_CSV
from ray_persona.corpus.platforms.x import RTWEET, TWINT, X_ARCHIVE, X_DELETIONS, X_V1, X_V2, X_V2_PAGE, X_WEB

# Of the platforms that match the same records, the first takes precedence.
PLATFORMS = (
    *(REDDIT, REDDIT_CSV),
    *(X_V1, X_V2, X_V2_PAGE, X_ARCHIVE, X_WEB, X_DELETIONS, RTWEET, TWINT),
    *(BLUESKY_VIEW, BLUESKY_MINET, JETSTREAM),
    *(MASTODON_OUTBOX, MASTODON_STATUS),
    *(TELEGRAM, DISCORD, DISCORD_CSV, MESSENGER),
    *(YOUTUBE, TIKTOK, INSTAGRAM),
    *(CONVOKIT_REDDIT, CONVOKIT, QUALTRICS, MARKED_RECORDS),
)
PLATFORM_NAMES = frozenset(platform.name for platform in PLATFORMS if platform.name)
# The top-level fields that some platform reads as objects.
OBJECT_FIELDS = frozenset(
    path.partition(".")[0]
    for platform in PLATFORMS
    for field in platform.fields
    for path in " or ".join(get_inputs(field)).split(" or ")
    if "." in path
)


def detect_platform(names: Sequence[str], requested_format: str | None = None) -> Platform | None:
    """Return the first platform whose signature is among the paths `names`, or None for plain records.

    If `requested_format` names a platform, that one applies even without a match.
    """
    named_platforms = [
        platform for platform in PLATFORMS if platform.name and platform.name == requested_format
    ]
    index = PathIndex(names)
    for platform in named_platforms or PLATFORMS:
        if all(map(index.find_columns, platform.signature)):
            return platform
    return max(
        named_platforms,
        key=lambda platform: (
            sum(bool(index.find_columns(field)) for field in platform.signature) - len(platform.signature)
        ),
        default=None,
    )
