"""Labelled data for training and evaluation.

This package, `training` and `evaluation` use four terms:

dataset  The opened DATA arguments, not yet read: `LabelledDataset`.
post     One text with its author and labels: a row of `LABELLED_POSTS_SCHEMA`. A shard is a table of posts.
case     The unit that has one label vector and that metrics count: a user or a post, by task. See `Cases`.
example  One input of the network: a window of a post, or a sample of a user's posts. A case's score is the
         weighted mean of its examples' scores.
"""
