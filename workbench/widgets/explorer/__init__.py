"""The pass explorer. Python computes and measures; the scripts in `static/` draw, and hold no logic of the compiler."""
