"""The frame around the panels: window, toolbar, footer, banner and theme."""
