"""This package gives the trainers of Hugging Face and Lightning a `Checkpointer`. It imports neither.

Neither framework's own resume repeats an unbroken run: both lose their place in the data, or in the random
generators. So each adapter saves just before its loop fetches a batch, and brings the loop back to that
point itself. `huggingface.py` and the `lightning` package hold every use of the frameworks' private names.
"""
