"""Chat exports: Telegram Desktop, Discord (DiscordChatExporter and the API), Messenger and Instagram."""

from dataclasses import replace

from ray_persona.corpus.platforms.base import (
    BOT,
    DELETED,
    IS_EMPTY,
    NO_USER,
    NOT_A_POST,
    PRIVATE,
    REPOST,
    Platform,
    Rule,
    reject_unless,
)
from ray_persona.text.markup import strip_discord_markup

_DISCORD_DELETED_USER = "456226577798135808"  # all deleted accounts share it
_DISCORD_SYSTEM_TYPES = (
    r"Recipient(?:Add|Remove)|Call|Channel\w+|Guild\w+|ThreadCreated|PollResult|[1-9]|1[0-8]|2[124-9]|[3-9]\d"
)

TELEGRAM = Platform(
    name="telegram",
    signature=("from_id or actor_id", "text", "date_unixtime or text_entities or from"),
    user="from_id",
    text=("text",),
    id="id",
    time="date_unixtime or date",  # `date` is in the exporting computer's zone
    rules=(
        Rule(NOT_A_POST, "type", "service"),
        Rule(PRIVATE, "chat.type", "personal_chat|bot_chat|saved_messages|replies|private"),
        reject_unless(REPOST, "forwarded_from", IS_EMPTY),
    ),
)
DISCORD = Platform(
    name="discord",
    signature=(
        "author.id",
        "content",
        "channel.type or guild.id or author.discriminator or author.isBot or mention_everyone",
    ),
    user="author.id",
    text=("content",),
    id="id",
    time="timestamp",
    markup=strip_discord_markup,
    rules=(
        Rule(NOT_A_POST, "type", _DISCORD_SYSTEM_TYPES),
        Rule(PRIVATE, "channel.type", "DirectTextChat|DM|1"),
        Rule(BOT, "author.isBot or author.bot"),
        Rule(NO_USER, "author.id", _DISCORD_DELETED_USER),
    ),
)
DISCORD_CSV = replace(DISCORD, signature=("author.id", "author", "content", "attachments", "reactions"))
MESSENGER = Platform(
    name="messenger",
    signature=("sender_name", "timestamp_ms", "content"),
    user="sender_name",
    text=("content",),
    time="timestamp_ms",
    rules=(Rule(PRIVATE, "chat.participant_count", "[0-2]"), Rule(DELETED, "is_unsent")),
)
