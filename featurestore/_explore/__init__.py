"""Summaries, statistics, neighbours, plots and the widget. Heavy libraries load on first use."""
