"""This folder compiles the tap and keeps the builds. Importing it does not import torch."""
