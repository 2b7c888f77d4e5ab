"""Fetches rows and delivers gradients. Only this folder knows which strategy is in force."""
