"""The update: gradients, loss scaling, clipping and AdamW."""
