"""BERT and XLM-RoBERTa, as embedders and as cross-encoders."""
