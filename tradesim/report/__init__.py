"""Renders `report.html`, one self-contained page, from the tables that it is given."""

from tradesim.report.contents import Report as Report
from tradesim.report.page import render as render
from tradesim.report.page import write_report as write_report
