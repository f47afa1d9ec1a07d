"""Present results as tables, text, figures and a page."""
