"""The tokenizer models (BPE, WordPiece, Unigram and SentencePiece), which turn words into ids.

A batch is held flat: the values of all words or rows lie end to end in one vector, and `splits`
says where each one's values start, and then where the last one's end.
"""
