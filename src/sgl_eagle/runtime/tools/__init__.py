"""Tool calls: which parser reads them, and what the APIs promise of them."""
