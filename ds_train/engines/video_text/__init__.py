"""Video-text pretraining, retrieval and question answering (after LAVENDER, arXiv 2206.07160)."""
