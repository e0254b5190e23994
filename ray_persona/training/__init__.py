"""Training and cross-validation. `ray_persona.datasets` defines the terms dataset, post, case and example.

`api` validates the arguments (`plan`), splits the posts and computes their statistics (`preparation`), and
starts the workers (`distributed`). Each worker runs `fitting.fit_model`, which trains (`trainer` or `linear`)
and calibrates (`calibration`). The worker of rank 0 writes the model directory (`output`).
"""
